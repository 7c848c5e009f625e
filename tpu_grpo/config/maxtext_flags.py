"""A MaxText RL config, or its flags, as one of ours. It needs no MaxText."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tpu_grpo.config.loading import parse_config
from tpu_grpo.config.yaml_text import dump_yaml, parse_yaml
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields

SAME = {
    "model_name": "model.maxtext.name",
    "load_parameters_path": "model.maxtext.checkpoint",
    "tokenizer_path": "model.name",
    "dtype": "model.dtype",
    "ici_tensor_parallelism": "mesh.tp",
    "dataset_name": "data.path",
    "train_split": "data.split",
    "hf_subset": "data.subset",
    "eval_dataset_name": "eval.path",
    "eval_split": "eval.split",
    "eval_interval": "eval.every",
    "num_eval_passes": "eval.samples",
    "data_shuffle_seed": "run.seed",
    "checkpoint_period": "run.checkpoint_every",
    "max_num_checkpoints_to_keep": "run.keep_checkpoints",
    "batch_size": "train.prompts_per_step",
    "learning_rate": "train.learning_rate",
    "adam_b1": "train.adam_beta1",
    "adam_b2": "train.adam_beta2",
    "adam_weight_decay": "train.weight_decay",
    "max_prefill_predict_length": "rollout.max_prompt_tokens",
    "decode_sampling_temperature": "rollout.temperature",
    "stop_strings": "rollout.stop",
    "hbm_utilization_vllm": "rollout.hbm_fraction",
    "rollout_tensor_parallelism": "rollout.tp",
    "max_num_seqs": "rollout.max_concurrent",
    "rl.num_generations": "rl.num_generations",
    "rl.num_iterations": "rl.num_iterations",
    "rl.grpo_beta": "rl.kl_weight",
    "rl.grpo_epsilon": "rl.clip_low",
    "rl.system_prompt": "data.system_prompt",
}
DEFAULTS = {
    "dtype": "bfloat16",
    "dataset_name": "openai/gsm8k",
    "hf_subset": "main",
    "data_shuffle_seed": 42,
    "batch_size": 1,
    "num_batches": 4,
    "num_epoch": 1,
    "train_fraction": 1.0,
    "learning_rate": 3e-6,
    "warmup_steps_fraction": 0.1,
    "adam_weight_decay": 0.1,
    "gradient_clipping_threshold": 0.1,
    "max_prefill_predict_length": 256,
    "max_target_length": 1024,
    "decode_sampling_temperature": 0.9,
    "decode_sampling_top_k": 50,
    "hbm_utilization_vllm": 0.72,
    "rl.num_generations": 2,
    "rl.num_iterations": 1,
    "rl.grpo_beta": 0.08,
    "rl.grpo_epsilon": 0.2,
    "rl.loss_algo": "grpo",
    "rl.loss_agg_mode": "sequence-mean-token-mean",
}
"""What MaxText 0.2.7 uses where a key is not given, and we would not."""

_LOSSES = {
    ("grpo", "sequence-mean-token-mean"): {"rl.loss": "grpo"},
    ("grpo", "token-mean"): {"rl.loss": "dapo"},
    ("grpo", "sequence-mean-token-scale"): {"rl.loss": "dr_grpo"},
    ("gspo-token", "sequence-mean-token-mean"): {"rl.loss": "gspo"},
    ("gspo-token", "token-mean"): {"rl.loss": "gspo", "rl.averaging": "token"},
    ("gspo-token", "sequence-mean-token-scale"): {"rl.loss": "gspo", "rl.averaging": "constant"},
}
_SUPPORTED = re.compile(r"(llama3\.1|qwen2(\.5)?|qwen3)-[\d.]+b(-(?i:instruct|base|thinking)[\w-]*)?")
_NO_TEST_SPLIT = ("nvidia/OpenMathInstruct-2", "nvidia/OpenMathReasoning", "open-r1/OpenR1-Math-220k")
"""MaxText evaluates these on a share of their training split."""
_TRUNCATION = "it would make the importance ratio wrong, so training samples from the whole distribution"
_REASONS = {
    "decode_sampling_top_k": _TRUNCATION,
    "decode_sampling_nucleus_p": _TRUNCATION,
    "model_name": "only dense Llama 3.1, Qwen2 and Qwen3 models train here",
    "weight_dtype": "trained weights are always float32",
    "sampler_devices_fraction": "set rollout.chips to give the sampler chips of its own",
    "data_template_path": "set data.system_prompt",
    "reward_functions_path": "list the functions under rewards, without their tmvp_config parameter",
}
_DIFFERENCES = (
    "Tasks come from the whole data set; MaxText repeats its first num_batches batches in each epoch.",
    "A setting that you left empty, or at -1, takes our default.",
    "The reward is math_answer; MaxText's format rewards and prompt template are not carried over.",
)


def translate(words: Sequence[str]) -> tuple[str, list[str]]:
    """Our config as YAML, and a line for each key that had no counterpart. The YAML has those as comments."""
    given: Fields = {}
    for word in words:
        key, equals, text = word.partition("=")
        if equals and not Path(word).is_file():
            given |= dict(_flat({key.lstrip("-"): parse_yaml(text, f"The value of {key}")}))
        else:
            given |= _read(Path(word), ())
    missing = [key for key in ("model_name", "tokenizer_path", "load_parameters_path") if not given.get(key)]
    if missing:
        raise InputError(f"Add {', '.join(f'{key}=...' for key in missing)}, as you would for MaxText.")
    theirs = DEFAULTS | given
    try:
        ours = _convert(theirs)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot translate these settings: {error}") from error
    nested: Fields = {}
    for key, value in ours.items():
        *sections, last = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    text = dump_yaml(nested)
    parse_config(text.encode(), "the translation")
    left = [
        json.dumps(f"{key}={'...' if 'access_token' in key else value}")[1:-1][:200]
        + (f" ({_REASONS[key]})" if key in _REASONS else "")
        for key, value in theirs.items()
    ]
    notes = [*_DIFFERENCES, "No counterpart:", *(f"  {line}" for line in left)]
    return "".join(f"# {line}\n" for line in notes) + text, left


def _convert(theirs: Fields) -> Fields:
    """Removes from `theirs` each key that it uses."""
    renamed = {our_key: theirs.pop(key, None) for key, our_key in SAME.items()}
    ours = {key: value for key, value in renamed.items() if value not in (None, "", -1)}
    loss = theirs.pop("rl.loss_algo"), theirs.pop("rl.loss_agg_mode")
    if loss not in _LOSSES:
        known = ", ".join(" with ".join(pair) for pair in _LOSSES)
        raise ValueError(f"no loss matches rl.loss_algo={loss[0]} with rl.loss_agg_mode={loss[1]}. These do: {known}.")
    steps = max(int(theirs.pop("num_batches") * theirs.pop("num_epoch") * float(theirs.pop("train_fraction"))), 1)
    ours |= {
        "rewards": ["math_answer"],
        "rollout.engine": "vllm",
        "rollout.max_completion_tokens": theirs.pop("max_target_length") - ours.get("rollout.max_prompt_tokens", 0),
        **_LOSSES[loss],
        "rl.advantage_scale": "group",
        "rl.clip_high": theirs.pop("rl.epsilon_high", None) or ours.get("rl.clip_low"),
        "train.steps": steps,
        **_schedule(theirs, steps, ours.get("rl.num_iterations", 1)),
        "train.max_grad_norm": float(theirs.pop("gradient_clipping_threshold") or 0) or None,
        "model.remat": theirs.pop("remat_policy", "full") != "none",
    }
    if theirs.get("base_output_directory"):
        folder = str(theirs.pop("base_output_directory")).rstrip("/")
        ours["run.dir"] = f"{folder}/{theirs.pop('run_name', None) or 'run'}"
    if not _SUPPORTED.fullmatch(str(ours["model.maxtext.name"])):
        theirs["model_name"] = ours["model.maxtext.name"]
    if any(key.startswith("eval.") for key in ours):
        ours.setdefault("eval.path", ours.get("data.path"))
        if ours["eval.path"] == ours.get("data.path") and ours["eval.path"] in _NO_TEST_SPLIT:
            ours |= {"eval.path": None, "eval.holdout": 256}
    files = theirs.pop("hf_train_files", None)
    if files:
        if ours.get("eval.path") == ours.get("data.path"):
            ours["eval.subset"] = ours.get("data.subset")
        ours |= {"data.path": files, "data.subset": None}
    if theirs.get("decode_sampling_top_k") in (None, 0, -1):
        del theirs["decode_sampling_top_k"]
    return ours


def _schedule(theirs: Fields, steps: int, iterations: int) -> Fields:
    """MaxText's is always a cosine down to 0, whose length it counts in optimiser steps."""
    length = theirs.pop("learning_rate_schedule_steps", None) or -1
    has_own_length = length > 0 and length != theirs.get("steps")  # MaxText reads a copy of `steps` as unset
    updates = length if has_own_length else steps * iterations
    return {
        "train.warmup_steps": int(float(theirs.pop("warmup_steps_fraction")) * updates),
        "train.schedule": "cosine",
        "train.schedule_steps": math.ceil(length / iterations) if has_own_length else None,
    }


def _read(path: Path, parents: tuple[Path, ...]) -> Fields:
    try:
        raw = parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read the MaxText config {path}: {error.strerror}.") from error
    if not isinstance(raw, dict):
        raise InputError(f"{path} must be a YAML mapping.")
    values = dict(_flat(raw))
    base = (path.parent / str(values.get("base_config"))).resolve()
    # MaxText's own base.yml holds a thousand keys of pre-training. It stays in the list, as `base_config`.
    if base.is_file() and base.name != "base.yml" and base not in parents:
        del values["base_config"]
        return _read(base, (*parents, base)) | values
    return values


def _flat(values: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key == "rl" and isinstance(value, dict):
            yield from ((f"rl.{inner}", item) for inner, item in value.items())
        else:
            yield str(key), value
