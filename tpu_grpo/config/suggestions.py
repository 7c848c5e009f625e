"""Which setting an unknown key means: a misspelt or misplaced one of ours, or another trainer's name for one."""

import difflib
from collections.abc import Sequence

# As TRL, verl, Tunix and MaxText call them, and some short forms. A name that means something else is not listed:
# TRL's per_device_train_batch_size counts completions, a warmup_ratio is no number of steps, and verl's
# ppo_mini_batch_size is no number of mini-batches.
_OTHER_NAMES = {
    "model.name": "model_name_or_path model_path model_id tokenizer_path",
    "model.revision": "model_revision",
    "model.dtype": "torch_dtype bf16 rollout_dtype",
    "model.remat": "gradient_checkpointing enable_gradient_checkpointing remat_policy remat_config",
    "model.lora": "use_peft peft_config lora_config",
    "model.lora.rank": "lora_r lora_config_rank",
    "model.lora.alpha": "lora_config_alpha",
    "model.lora.targets": "target_modules lora_target_modules",
    "model.maxtext.checkpoint": "load_parameters_path",
    "mesh.fsdp": "fsdp_size ici_fsdp_parallelism",
    "mesh.tp": "ici_tensor_parallelism",
    "data": "dataset",
    "data.path": "dataset_name dataset_path train_files hf_train_files",
    "data.sources": "datasets dataset_mixture dataset_mixer",
    "data.split": "dataset_train_split train_split",
    "data.subset": "dataset_config hf_subset",
    "data.prompt_column": "prompt_key",
    "data.answer_column": "answer_key",
    "data.template_kwargs": "chat_template_kwargs apply_chat_template_kwargs",
    "data.shuffle": "shuffle_dataset enable_data_shuffling",
    "rewards": "reward_funcs reward_fns reward_functions reward_functions_path custom_reward_function",
    "rewards.weight": "reward_weights",
    "rollout.engine": "use_vllm rollout_name",
    "rollout.temperature": "temp decode_sampling_temperature",
    "rollout.max_prompt_tokens": "max_prompt_length max_prefill_predict_length",
    "rollout.max_completion_tokens": (
        "max_completion_length max_response_length response_length max_tokens_to_generate total_generation_steps "
        "max_new_tokens max_tokens"
    ),
    "rollout.max_concurrent": "max_num_seqs",
    "rollout.stop": "stop_strings stop_sequences",
    "rollout.tp": (
        "vllm_tensor_parallel_size tensor_parallel_size rollout_tensor_model_parallel_size rollout_tensor_parallelism"
    ),
    "rollout.hbm_fraction": (
        "vllm_gpu_memory_utilization gpu_memory_utilization rollout_vllm_hbm_utilization hbm_utilization_vllm"
    ),
    "rollout.regex": "vllm_guided_decoding_regex vllm_structured_outputs_regex",
    "episode.environment": "env environment_factory",
    "episode.max_turns": "max_assistant_turns episode_max_steps",
    "rl.loss": "loss_type loss_algo loss_mode importance_sampling_level",
    "rl.averaging": "loss_agg_mode",
    "rl.num_generations": "rollout_n rl_n group_size",
    "rl.num_iterations": "ppo_epochs",
    "rl.dynamic_sampling": "filter_groups_enable",
    "rl.dynamic_sampling_reward": "filter_groups_metric",
    "rl.max_draw_factor": "max_num_gen_batches",
    "rl.advantage_scale": "scale_rewards norm_adv_by_std_in_grpo",
    "rl.normalize_each_reward": "multi_objective_aggregation",
    "rl.clip_low": "epsilon epsilon_low grpo_epsilon clip_ratio clip_ratio_low",
    "rl.clip_high": "epsilon_high clip_ratio_high",
    "rl.kl_weight": "beta grpo_beta kl kl_coef kl_loss_coef use_kl_loss",
    "rl.importance_cap": "vllm_importance_sampling_cap tis_imp_ratio_cap",
    "rl.mask_truncated": "mask_truncated_completions",
    "train.steps": "max_steps num_steps total_training_steps num_batches",
    "train.epochs": "num_train_epochs total_epochs num_epoch num_epochs",
    "train.prompts_per_step": "batch_size train_batch_size",
    "train.minibatches": "steps_per_generation num_mini_batches num_minibatches",
    "train.learning_rate": "lr",
    "train.warmup_steps": "warmup lr_warmup_steps",
    "train.schedule": "lr_scheduler_type lr_scheduler warmup_style",
    "train.schedule_steps": "learning_rate_schedule_steps",
    "train.final_learning_rate": "min_lr",
    "train.adam_beta1": "adam_b1",
    "train.adam_beta2": "adam_b2",
    "train.adam_epsilon": "adam_eps",
    "train.weight_decay": "adam_weight_decay",
    "train.max_grad_norm": "grad_clip clip_grad gradient_clipping_threshold",
    "train.row_tokens": "ppo_max_token_len_per_gpu",
    "train.patience": "early_stopping_patience",
    "eval.sets": "eval_datasets",
    "eval.path": "val_files eval_dataset eval_dataset_name",
    "eval.split": "dataset_test_split",
    "eval.every": "eval_steps test_freq eval_every_n_steps eval_interval",
    "eval.samples": "eval_num_generations num_generations_eval val_kwargs_n num_eval_passes",
    "eval.temperature": "val_kwargs_temperature",
    "run.dir": "output_dir default_local_dir checkpoint_root_directory base_output_directory",
    "run.seed": "data_shuffle_seed",
    "run.checkpoint_every": "save_steps save_freq save_interval_steps checkpoint_period",
    "run.keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep max_to_keep max_num_checkpoints_to_keep",
    "run.keep_best": "load_best_model_at_end",
    "run.best_by": "metric_for_best_model",
    "run.wandb_project": "wandb project_name",
}
_COUNTERPARTS = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()}
_VAGUE = {"name", "path", "args", "alpha", "weight", "every", "function", "checkpoint", "overrides", "dir", "timeout"}
_VAGUE |= {"epsilon", "beta", "max_steps", "batch_size"}
"""Outside its own section, such a name is likely to mean something else."""


def suggest(key: str, value: object, known: Sequence[str]) -> str | None:
    """The known key that is meant, if any. Where a section is unknown, `value` holds the rest of the key."""
    parts = [part for part in key.lower().replace("-", "_").strip("_").split(".") if not part.isdigit()]
    found = _match(parts, known)
    is_section = any(name.startswith(f"{found}.") for name in known)
    if (found is None or is_section) and isinstance(value, dict) and len(value) == 1:
        ((inner, rest),) = value.items()
        return suggest(f"{key}.{inner}", rest, known)
    return found


def _match(parts: list[str], known: Sequence[str]) -> str | None:
    """The more of the key's last parts agree, the surer the match, so the whole key is tried first."""
    for start in range(len(parts)):
        name = "_".join(parts[start:])
        counterpart = _COUNTERPARTS.get(name, "")
        if name in _VAGUE and len(parts) > 1 and not counterpart.startswith(f"{parts[0]}."):
            return None
        if counterpart:
            return counterpart
        similar = [(_likeness(name, ending), key) for key in known for ending in _endings(key, whole=start == 0)]
        score, best = max(similar, key=lambda pair: pair[0])
        if score:
            return best
    return None


def _endings(key: str, whole: bool) -> list[str]:
    """`model.lora.rank` may be written with any of its sections left out. A section's name must stand alone."""
    parts = key.split(".")
    if len(parts) == 1:
        return parts if whole else []
    return ["_".join(parts[start:]) for start in range(len(parts))] + [f"{parts[0]}_{parts[-1]}"]


def _likeness(typed: str, name: str) -> float:
    """0 unless every word is the same but for a slip, so that `min_` is no typo of `max_`."""
    typed_words, words = typed.split("_"), name.split("_")
    if len(typed_words) != len(words):  # only the underscores may differ
        return float("".join(typed_words) == "".join(words))
    if not all(map(_is_slip, typed_words, words)):
        return 0
    return difflib.SequenceMatcher(None, typed, name).ratio()


def _is_slip(typed: str, word: str) -> bool:
    return sorted(typed) == sorted(word) or difflib.SequenceMatcher(None, typed, word).ratio() >= 0.75
