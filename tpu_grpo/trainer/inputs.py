"""Loads and checks all that a run reads before it needs a device: tasks, rewards, tokenizer, architecture. No JAX."""

import contextlib
import dataclasses
import gc
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_grpo.config.schema import RL, Config, Data
from tpu_grpo.episodes.session import Player
from tpu_grpo.errors import InputError
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.source import describe_model, export_record
from tpu_grpo.models.tokenizer import check_round_trip
from tpu_grpo.records import Task
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rewards.functions import load_reward
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.runs import storage
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import terminal
from tpu_grpo.system.user_code import load_callable
from tpu_grpo.tasks.history import TRUE_REWARD, History, TaskHook, self_verification
from tpu_grpo.tasks.preparing import TaskPreparer
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.trainer import players
from tpu_grpo.trainer.data import DATA_SET, fingerprint, read_data


@dataclass(frozen=True)
class Inputs:
    """What `load_inputs` found. Only the trainer's set-up sees it whole, and hands each part what that needs."""

    config: Config
    architecture: Architecture
    tokenizer: Any
    prompts: PromptBuilder
    preparer: TaskPreparer
    rewards: RewardCaller
    tasks: list[Task]
    eval_tasks: list[Task]
    player: Player | None
    grammar: Grammar | None

    def close(self) -> None:
        """Ends what the rewards and the player have started."""
        self.rewards.close()
        if self.player:
            self.player.close()


def load_inputs(config: Config, run: RunFolder | None = None) -> Inputs:
    """The cheapest checks come first, so that a mistake shows before a download.

    `run` is the run whose held-out tasks stay as they are: by default the one in `run.dir`, unless that is a bucket.
    """
    if run is None and storage.is_local(storage.locate(config.run.dir)):
        run = RunFolder(config.run.dir, leader=False)
    _warn_of_idle_settings(config.rl, config.train.minibatches)
    functions = [load_reward(item.function, item.weight, item.args, item.name) for item in config.rewards]
    rewards = RewardCaller(functions, config.run.reward_timeout)
    with _long_lived():
        tasks, eval_tasks = read_data(config, run)
    hook = _load_hook(config.data)
    added_columns = ["conversation"] if config.episode.played else []
    if hook:
        added_columns += [TRUE_REWARD, *hook(tasks[0], History(1), ()).columns]
    rewards.check_columns(tasks, added_columns)
    if eval_tasks:
        rewards.check_columns(eval_tasks, added_columns)
    players.check_health(config.episode)

    architecture, tokenizer = configured_model(config)
    if tokenizer is None:
        raise InputError(f"The model {config.model.name!r} has no tokenizer files.")
    _warn_of_another_system_prompt(config.model.name, config.data.system_prompt)
    prompts = PromptBuilder(tokenizer, config.data.system_prompt, config.data.template_kwargs, architecture.vocab_size)
    rollout, grammar = config.rollout, None
    if rollout.constrained:
        grammar = Grammar(
            tokenizer,
            architecture.vocab_size,
            architecture.stop_ids,
            regex=rollout.regex,
            json_schema=rollout.json_schema,
        )
    preparer = TaskPreparer(prompts, rollout.max_prompt_tokens, hook)
    first = preparer.first(tasks, 1)
    if not first:
        length = preparer.length(tasks[0]) or f"over {2 * rollout.max_prompt_tokens}"
        raise InputError(
            f"Every prompt is longer than rollout.max_prompt_tokens ({rollout.max_prompt_tokens}); "
            f"the first has {length} tokens. Raise that limit."
        )
    check_round_trip(tokenizer, first[0].task.question)
    player = players.load_player(config)  # last, since it may start processes
    return Inputs(config, architecture, tokenizer, prompts, preparer, rewards, tasks, eval_tasks, player, grammar)


def configured_model(config: Config) -> tuple[Architecture, Any]:
    """The model's architecture under this config, and its tokenizer. It refuses limits that the model cannot meet."""
    architecture, tokenizer = describe_model(config.model.name)
    if architecture.context and config.rollout.total_tokens > architecture.context:
        raise InputError(
            f"rollout.max_prompt_tokens plus rollout.max_completion_tokens is {config.rollout.total_tokens}, "
            f"but the model's context holds {architecture.context}."
        )
    if config.rollout.engine == "vllm" and not architecture.splits_over(config.sampler_tp):
        raise InputError(
            f"vLLM cannot split {architecture.num_heads} heads and {architecture.num_kv_heads} KV heads over "
            f"{config.sampler_tp} devices. Change rollout.tp."
        )
    return dataclasses.replace(architecture, dtype=config.model.dtype, remat=config.model.remat), tokenizer


def fingerprints(tasks: Sequence[Task], architecture: Architecture, chat_template: Any) -> dict[str, str | None]:
    """Of the contents, so that a file may move or change its encoding. A checkpoint has one of the weights."""
    encode = json.JSONEncoder(default=str).encode
    rope = f"base {architecture.rope_theta:g}"
    if architecture.rope_scaling:
        rope += f", scaled by {dataclasses.astuple(architecture.rope_scaling)}"
    template = chat_template
    if chat_template:
        template = f"digest {hashlib.sha256(encode(chat_template).encode()).hexdigest()[:16]}"
    return {
        DATA_SET: fingerprint(tasks),
        "RoPE": rope,
        "chat template": template,
    }


def _load_hook(data: Data) -> TaskHook | None:
    if not data.task_hook:
        return None
    function = load_callable(data.task_hook, "data.task_hook", {"self_verification": self_verification})
    return TaskHook(function, data.task_hook_args)


def _warn_of_idle_settings(rl: RL, minibatches: int) -> None:
    if rl.max_draw_factor != RL().max_draw_factor and not rl.dynamic_sampling:
        terminal.warn("rl.max_draw_factor changes nothing without rl.dynamic_sampling=true.")
    # All of these act on the ratio of the new policy to the old one.
    idle = [f"rl.{key}" for key in ("clip_low", "clip_high", "cispo_cap") if getattr(rl, key) != getattr(RL(), key)]
    same_as = {"cispo": "dapo", "gspo": "grpo"}.get(rl.loss)
    if same_as:
        idle.append(f"rl.loss={rl.loss} in place of {same_as}")
    if idle and rl.num_iterations == 1 and minibatches == 1:
        terminal.warn(
            f"With one update a batch the ratio is always 1, so the weights are the same with or without "
            f"{' and '.join(idle)}. Set train.minibatches or rl.num_iterations to 2 or more for that to matter."
        )


def _warn_of_another_system_prompt(model: str, system_prompt: str | None) -> None:
    record = export_record(model)
    if record and record.get("system_prompt") != system_prompt:
        terminal.warn(
            f"The model was trained under the system prompt {record.get('system_prompt')!r}, and data.system_prompt "
            f"is {system_prompt!r}. A tuned model often does much worse under another prompt."
        )


@contextlib.contextmanager
def _long_lived() -> Iterator[None]:
    """For making millions of objects that stay. The garbage collector would walk them again and again."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
