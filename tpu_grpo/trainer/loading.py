"""Loads and checks all that a run reads before it needs a device: tasks, rewards, tokenizer, architecture. No JAX."""

import contextlib
import dataclasses
import gc
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_grpo.config.schema import Config, Data
from tpu_grpo.config.secrets import refuse_credentials, written_credentials
from tpu_grpo.episodes.session import Player
from tpu_grpo.errors import InputError
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.source import describe_model
from tpu_grpo.models.tokenizer import check_round_trip, tokenizer_digest
from tpu_grpo.records import ENVIRONMENT, Task
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rewards.functions import load_reward
from tpu_grpo.rewards.styles import RunState
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.runs import storage
from tpu_grpo.runs.folder import TOKENIZER, RunFolder
from tpu_grpo.system import credentials, redaction, terminal
from tpu_grpo.system.user_code import load_callable
from tpu_grpo.tasks.history import TRUE_REWARD, History, TaskHook, self_verification
from tpu_grpo.tasks.prompts import PromptBuilder, tools_of
from tpu_grpo.tasks.rows import prefill
from tpu_grpo.tasks.stream import TaskPreparer
from tpu_grpo.trainer import cautions, players
from tpu_grpo.trainer.supplied import Supplied
from tpu_grpo.trainer.task_split import DATA_SET, fingerprint, read_data

_ROW_TOOLS = "rows' tools"  # in a run's identity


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
    predates_row_tools: bool = False
    """The first release showed the model no row's tools, and a run keeps the prompts that it started with."""
    seeds_by_wave: bool = False
    """The releases that recorded no tokenizer seeded episodes so, and a run keeps its random numbers."""

    def close(self) -> None:
        """Ends what the rewards and the player have started."""
        self.rewards.close()
        if self.player:
            self.player.close()


def load_inputs(config: Config, run: RunFolder | None = None, supplied: Supplied | None = None) -> Inputs:
    """The cheapest checks come first, so that a mistake shows before a download.

    `run` is the run whose held-out tasks stay as they are: by default the one in `run.dir`, unless that is a bucket.
    `supplied` holds what the config marks as living in Python.
    """
    supplied = supplied or Supplied()
    if run is None and storage.is_local(storage.locate(config.run.dir)):
        run = RunFolder(config.run.dir, leader=False)
    _check_credentials(config, run)
    cautions.warn_of_idle_settings(config.rl, config.train.minibatches)
    cautions.warn_of_mistyped_stops(config.rollout.stop)
    rewards = _load_rewards(config, supplied)
    with _long_lived():
        tasks, eval_tasks = read_data(config, run, supplied)
    redaction.remember_columns(tasks)
    redaction.remember_columns(eval_tasks)
    if config.episode.played:
        _refuse_prefills([*tasks, *eval_tasks])
    hook = _load_hook(config.data)
    added_columns = ["conversation"] if config.episode.played else []
    if hook:
        added_columns += [TRUE_REWARD, *hook(tasks[0], History(1), ()).columns]
    rewards.keywords.check(tasks, added_columns)
    if eval_tasks:
        rewards.keywords.check(eval_tasks, added_columns)
    players.check_health(config.episode)

    architecture, tokenizer = configured_model(config)
    if tokenizer is None:
        raise InputError(f"The model {config.model.name!r} has no tokenizer files.")
    cautions.warn_of_other_prompting(config.model.source, config.data)
    predates_row_tools = bool(run and not run.fingerprint(_ROW_TOOLS) and run.has_trained())
    if predates_row_tools and any(map(tools_of, [*tasks, *eval_tasks])):
        terminal.say(f"The run in {config.run.dir} started without rows' `tools` in its prompts, and goes on so.")
    prompts = _prompt_builder(config, tokenizer, architecture.vocab_size, predates_row_tools)
    rewards.run.prompts = prompts
    prompts.warn_of_surprises([*tasks, *eval_tasks])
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
    return Inputs(
        config,
        architecture,
        tokenizer,
        prompts,
        preparer,
        rewards,
        tasks,
        eval_tasks,
        player,
        grammar,
        predates_row_tools,
        seeds_by_wave=bool(run and not run.fingerprint(TOKENIZER) and run.has_trained()),
    )


def _check_credentials(config: Config, run: RunFolder | None) -> None:
    """Refuses one that the config writes out. A run that has trained with one goes on with it."""
    if written_credentials(config):
        refuse_credentials(config, run.config() if run and run.has_trained() else None)
        terminal.warn("The run's config.yaml holds a credential. Override it with ${env:NAME} to take it out.")


def configured_model(config: Config) -> tuple[Architecture, Any]:
    """The model's architecture under this config, and its tokenizer. It refuses limits that the model cannot meet."""
    architecture, tokenizer = describe_model(config.model.source, config.data.template_kwargs)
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
    return dataclasses.replace(architecture, dtype=config.model.dtype), tokenizer


def fingerprints(inputs: Inputs) -> dict[str, str | None]:
    """Of the contents, so that a file may move or change its encoding. A checkpoint has one of the weights."""
    architecture, tasks = inputs.architecture, inputs.tasks
    chat_template = None if inputs.prompts.raw else inputs.tokenizer.chat_template
    encode = json.JSONEncoder(default=str).encode
    rope = f"base {architecture.rope_theta:g}"
    if architecture.rope_scaling:
        rope += f", scaled by {dataclasses.astuple(architecture.rope_scaling)}"
    template = chat_template
    if chat_template:
        template = f"digest {hashlib.sha256(encode(chat_template).encode()).hexdigest()[:16]}"
    found = {DATA_SET: fingerprint(tasks), "RoPE": rope, "chat template": template}
    found[TOKENIZER] = tokenizer_digest(inputs.tokenizer)
    if not inputs.predates_row_tools:
        found[_ROW_TOOLS] = "shown"
    return found


def _load_rewards(config: Config, supplied: Supplied) -> RewardCaller:
    functions = [
        load_reward(
            item.function,
            item.weight,
            credentials.resolve(item.args, f"rewards.{index}.args"),
            item.name,
            style=item.style,
            supplied=supplied.functions,
            max_completion_tokens=config.rollout.max_completion_tokens,
        )
        for index, item in enumerate(config.rewards)
    ]
    _check_deciding_reward(config, [function.name for function in functions])
    state = RunState(answer_column=config.data.answer_column, steps=config.train.steps)
    return RewardCaller(functions, config.run.reward_timeout, state)


def _check_deciding_reward(config: Config, labels: Sequence[str]) -> None:
    name = config.rl.dynamic_sampling_reward
    labels = [*labels, ENVIRONMENT] if config.episode.played else labels
    if config.rl.dynamic_sampling and name and not any(f"{name}/".startswith(f"{label}/") for label in labels):
        raise InputError(
            f"rl.dynamic_sampling_reward is {name!r}, but the rewards are called: {', '.join(labels)}. "
            "Name one of those, or set it to null for their total."
        )


def _prompt_builder(config: Config, tokenizer: Any, vocab_size: int, hide_tools: bool) -> PromptBuilder:
    data, has_agent = config.data, bool(config.episode.agent or config.episode.command)
    return PromptBuilder(
        tokenizer,
        data.system_prompt,
        data.template_kwargs,
        vocab_size,
        chat_template=data.chat_template,
        row_tools=not (has_agent or hide_tools),  # an agent sends its own
    )


def _refuse_prefills(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if prefill(task) is not None:
            raise InputError(
                f"Task {task.id!r} ends with an assistant message. The model can continue one only in a single turn, "
                "not with an environment or an agent. Remove that message."
            )


def _load_hook(data: Data) -> TaskHook | None:
    if not data.task_hook:
        return None
    function = load_callable(data.task_hook, "data.task_hook", {"self_verification": self_verification})
    return TaskHook(function, credentials.resolve(data.task_hook_args, "data.task_hook_args"))


@contextlib.contextmanager
def _long_lived() -> Iterator[None]:
    """For making millions of objects that stay. The garbage collector would walk them again and again."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
