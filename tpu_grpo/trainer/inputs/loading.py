"""Loads and checks all that a run reads before it needs a device: tasks, rewards, the player and the tokenizer."""

import contextlib
import dataclasses
import gc
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tpu_grpo.config.marks import refuse_credentials, written_credentials
from tpu_grpo.config.schema import SELF_VERIFICATION, Config, Data, Episodes
from tpu_grpo.episodes.actions import parse_action
from tpu_grpo.episodes.environment import EnvironmentPlayer
from tpu_grpo.episodes.session import Player
from tpu_grpo.errors import InputError, RunError
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.source import describe_model
from tpu_grpo.models.tokenizer import check_round_trip, tokenizer_digest
from tpu_grpo.protocols import Fields, Tokenizer, UserFunction
from tpu_grpo.records import CONVERSATION, ENVIRONMENT, Task
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rewards.functions import load_reward
from tpu_grpo.rewards.keywords import RunState
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.runs import earlier_releases, storage
from tpu_grpo.runs.earlier_releases import DATA_SET, ROW_TOOLS, TOKENIZER
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import credentials, terminal, watchdog
from tpu_grpo.system.time_limit import EventLoop, TimeLimitReached, call_within
from tpu_grpo.system.user_code import describe_exception, load_callable
from tpu_grpo.tasks.history import TRUE_REWARD, History, TaskHook, self_verification
from tpu_grpo.tasks.prompts import PromptBuilder, tools_of
from tpu_grpo.tasks.rows import prefill
from tpu_grpo.tasks.stream import TaskPreparer
from tpu_grpo.trainer.inputs import cautions
from tpu_grpo.trainer.inputs.arguments import Supplied
from tpu_grpo.trainer.inputs.task_split import fingerprint, read_data


@dataclass(frozen=True)
class Inputs:
    """What `load_inputs` found. Only the trainer's set-up sees it whole, and hands each part what that needs."""

    config: Config
    architecture: Architecture
    tokenizer: Tokenizer
    prompts: PromptBuilder
    preparer: TaskPreparer
    rewards: RewardCaller
    tasks: list[Task]
    eval_tasks: list[Task]
    player: Player | None
    grammar: Grammar | None
    hides_row_tools: bool
    seeds_by_wave: bool
    """See `earlier_releases` for these two."""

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
    from huggingface_hub.constants import HF_HOME  # late: it reads the variables that make the Hub quiet

    supplied = supplied or Supplied()
    if run is None and storage.is_local(storage.locate(config.run.dir)):
        run = RunFolder(config.run.dir, leader=False)
    if written_credentials(config):
        refuse_credentials(config, earlier_releases.config_with_credentials(run))
        terminal.warn("The run's config.yaml holds a credential. Override it with ${env:NAME} to take it out.")
    cautions.warn_of_idle_settings(config.rl, config.train.minibatches)
    cautions.warn_of_mistyped_stops(config.rollout.stop)
    rewards = _load_rewards(config, supplied)
    with terminal.slow_phase("Reading the tasks"), watchdog.downloading(HF_HOME), _long_lived():
        tasks, eval_tasks = read_data(config, run, supplied)
    if config.episode.played:
        _refuse_prefills([*tasks, *eval_tasks])
    hook = _load_hook(config.data)
    added_columns = [CONVERSATION] if config.episode.played else []
    if hook:
        added_columns += [TRUE_REWARD, *hook(tasks[0], History(1), ()).columns]
    rewards.keywords.check(tasks, added_columns)
    if eval_tasks:
        rewards.keywords.check(eval_tasks, added_columns)
    _check_health(config.episode)

    architecture, tokenizer = configured_model(config)
    if tokenizer is None:
        raise InputError(f"The model {config.model.name!r} has no tokenizer files.")
    cautions.warn_of_other_prompting(config.model.source, config.data)
    hides_row_tools = earlier_releases.hides_row_tools(run)
    if hides_row_tools and any(map(tools_of, [*tasks, *eval_tasks])):
        terminal.say(f"The run in {config.run.dir} started without rows' `tools` in its prompts, and goes on so.")
    prompts = _prompt_builder(config, tokenizer, architecture.vocab_size, hides_row_tools)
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
    player = load_player(config)  # last, since it may start processes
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
        hides_row_tools,
        earlier_releases.seeds_by_wave(run),
    )


def configured_model(config: Config) -> tuple[Architecture, Tokenizer | None]:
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


def fingerprints(inputs: Inputs) -> Fields:
    """Of the contents, so that a file may move or change its encoding. A checkpoint has one of the weights."""
    architecture, tasks = inputs.architecture, inputs.tasks
    chat_template = None if inputs.prompts.raw else inputs.tokenizer.chat_template
    encode = json.JSONEncoder(default=str).encode
    rope = f"base {architecture.rope_theta:g}"
    if architecture.rope_scaling:
        rope += f", scaled by {dataclasses.astuple(architecture.rope_scaling)}"
    digest = f"digest {hashlib.sha256(encode(chat_template).encode()).hexdigest()[:16]}"
    found = {DATA_SET: fingerprint(tasks), "RoPE": rope, "chat template": digest if chat_template else chat_template}
    found[TOKENIZER] = tokenizer_digest(inputs.tokenizer)
    if not inputs.hides_row_tools:
        found[ROW_TOOLS] = "shown"
    return found


def _load_rewards(config: Config, supplied: Supplied) -> RewardCaller:
    functions = []
    for index, item in enumerate(config.rewards):
        item = item.model_copy(update={"args": credentials.resolve(item.args, f"rewards.{index}.args")})
        functions.append(load_reward(item, supplied.functions, config.rollout.max_completion_tokens))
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


def _prompt_builder(config: Config, tokenizer: Tokenizer, vocab_size: int, hide_tools: bool) -> PromptBuilder:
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
    function = load_callable(data.task_hook, "data.task_hook", {SELF_VERIFICATION: self_verification})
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


def load_player(config: Config) -> Player | None:
    """None where an episode is a single completion."""
    if config.episode.environment:
        return _environment_player(config.episode.environment, config.episode)
    if config.episode.played:
        from tpu_grpo.agents.agent import AgentPlayer  # it brings a web server

        return AgentPlayer(config)
    return None


def _check_health(settings: Episodes) -> None:
    """Calls `episode.health_check`, if there is one. A false result, an exception or a hang stops the run."""
    spec = settings.health_check
    if not spec:
        return
    function, loop = load_callable(spec, "episode.health_check"), EventLoop()
    slow = f"The health check {spec} took longer than episode.timeout ({settings.timeout:g} s)."
    try:
        healthy = call_within(settings.timeout, lambda: loop.resolve(function()), slow)
    except TimeLimitReached:
        raise RunError(slow) from None
    except Exception as error:  # The user's code.
        raise RunError(f"The health check raised {describe_exception(error, function)}.") from error
    finally:
        loop.close()
    if healthy is not None and not healthy:
        raise RunError(f"The health check {spec} returned {healthy!r:.60}.")


def _environment_class(spec: str) -> UserFunction:
    if spec != "openenv":
        return load_callable(spec, "episode.environment", classes=True)
    try:
        from tpu_grpo.episodes.openenv_client import OpenEnv
    except ImportError as error:
        raise InputError(
            f"episode.environment=openenv needs OpenEnv's client: pip install openenv ({error})."
        ) from error
    return OpenEnv


def _environment_player(spec: str, settings: Episodes) -> EnvironmentPlayer:
    environment = _environment_class(spec)
    parser = None
    if settings.parser:
        parser = load_callable(settings.parser, "episode.parser", {"parse_action": parse_action})
    args = credentials.resolve(settings.args, "episode.args")
    for key, value in args.items():
        if key.endswith("_fn") and isinstance(value, str):
            args[key] = load_callable(value, f"episode.args.{key}")
    # The user's own code gets a reply as it was sampled.
    read_by_a_built_in = parser is parse_action or (parser is None and spec == "openenv")
    return EnvironmentPlayer(environment, args, parser, settings.max_turns, marks_thinking=read_by_a_built_in)
