"""Everything that a run reads before it needs a device: tasks, rewards, tokenizer, architecture. No JAX."""

import dataclasses
import hashlib
import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_grpo.config.schema import Config
from tpu_grpo.episodes.actions import parse_action
from tpu_grpo.episodes.environment import EnvironmentPlayer
from tpu_grpo.episodes.session import Player
from tpu_grpo.errors import InputError, RunError
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.source import describe_model, export_record
from tpu_grpo.records import Task
from tpu_grpo.rewards.calling import Scorer, load_reward
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.system import quiet, terminal
from tpu_grpo.system.time_limit import Runner, TimeLimitReached
from tpu_grpo.system.user_code import describe_exception, load_callable
from tpu_grpo.tasks.history import TRUE_REWARD, History, TaskHook, self_verification
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.tasks.reading import read_tasks, select_tasks


@dataclass(frozen=True)
class Inputs:
    config: Config
    architecture: Architecture
    tokenizer: Any
    prompts: PromptBuilder
    rewards: Scorer
    tasks: list[Task]
    eval_tasks: list[Task]
    hook: TaskHook | None
    player: Player | None
    grammar: Grammar | None

    def close(self) -> None:
        self.rewards.close()
        if self.player:
            self.player.close()

    def fits(self, task: Task) -> bool:
        """A prompt that is too long is passed over. Cutting it would change the question."""
        return len(self.prompts.encode(task)) <= self.config.rollout.max_prompt_tokens

    def built(self, tasks: Sequence[Task], history: History, seed: tuple[int, ...]) -> list[Task]:
        """What the hook makes of these tasks. Where that is too long, the plain task stands."""
        if self.hook is None:
            return list(tasks)
        made = [self.hook(task, history, (*seed, i)) for i, task in enumerate(tasks)]
        if too_long := [i for i, task in enumerate(made) if not self.fits(task)]:
            terminal.warn(
                f"{len(too_long)} prompts from data.task_hook exceed rollout.max_prompt_tokens, and were not used."
            )
        return [tasks[i] if i in too_long else task for i, task in enumerate(made)]

    def describe_prompt(self, task: Task) -> str:
        return textwrap.indent(self.prompts.render(self.prompts.messages(task)), "  | ", lambda _: True)

    def fingerprints(self) -> dict[str, str | None]:
        """Of the contents, so that a file may move or change its encoding. A checkpoint has one of the weights."""
        digest = hashlib.sha256()
        encode = json.JSONEncoder(default=str).encode
        for task in self.tasks:
            digest.update(encode((task.id, task.messages, task.columns)).encode())
        a, template = self.architecture, self.tokenizer.chat_template
        scaling = f", scaled by {dataclasses.astuple(a.rope_scaling)}" if a.rope_scaling else ""
        return {
            "data set": f"{len(self.tasks)} tasks, digest {digest.hexdigest()[:16]}",
            "RoPE": f"base {a.rope_theta:g}{scaling}",
            "chat template": template and f"digest {hashlib.sha256(encode(template).encode()).hexdigest()[:16]}",
        }


def load_inputs(config: Config) -> Inputs:
    rewards = [load_reward(r.function, r.weight, r.args, r.name) for r in config.rewards]
    scorer = Scorer(rewards, config.run.reward_timeout)
    with quiet.long_lived():
        tasks, eval_tasks = read_data(config)
    hook, added = None, ["conversation"] * config.episode.played
    if spec := config.data.task_hook:
        function = load_callable(spec, "data.task_hook", {"self_verification": self_verification})
        hook = TaskHook(function, config.data.task_hook_args)
        added += [TRUE_REWARD, *hook(tasks[0], History(1), ()).columns]
    for some in filter(None, (tasks, eval_tasks)):
        scorer.check_columns(some, added)
    _check_health(config)
    architecture, tokenizer = configured_model(config)
    if tokenizer is None:
        raise InputError(f"The model {config.model.name!r} has no tokenizer files.")
    record = export_record(config.model.name)
    if record and record.get("system_prompt") != config.data.system_prompt:
        terminal.warn(
            f"The model was trained under the system prompt {record.get('system_prompt')!r}, and data.system_prompt "
            f"is {config.data.system_prompt!r}. A tuned model often does much worse under another prompt."
        )
    prompts = PromptBuilder(tokenizer, config.data.system_prompt, config.data.template_kwargs, architecture.vocab_size)
    rollout, grammar = config.rollout, None
    if rollout.constrained:
        shape = {"regex": rollout.regex, "json_schema": rollout.json_schema}
        grammar = Grammar(tokenizer, architecture.vocab_size, architecture.stop_ids, **shape)  # type: ignore[arg-type]
    inputs = Inputs(config, architecture, tokenizer, prompts, scorer, tasks, eval_tasks, hook, None, grammar)
    if not any(map(inputs.fits, tasks)):
        raise InputError(
            f"Every prompt is longer than rollout.max_prompt_tokens ({rollout.max_prompt_tokens}); "
            f"the first has {len(prompts.encode(tasks[0]))} tokens. Raise that limit."
        )
    return dataclasses.replace(inputs, player=_player(config))


def configured_model(config: Config) -> tuple[Architecture, Any]:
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


def _player(config: Config) -> Player | None:
    settings = config.episode
    if settings.environment:
        environment = load_callable(settings.environment, "episode.environment", classes=True)
        parser = settings.parser and load_callable(settings.parser, "episode.parser", {"parse_action": parse_action})
        args = {
            key: load_callable(value, f"episode.args.{key}")
            if key.endswith("_fn") and isinstance(value, str)
            else value
            for key, value in settings.args.items()
        }
        return EnvironmentPlayer(environment, args, parser or None, settings.max_turns)
    if settings.played:
        from tpu_grpo.agents.agent import AgentPlayer

        return AgentPlayer(config)
    return None


def _check_health(config: Config) -> None:
    if not (spec := config.episode.health_check):
        return
    function, runner = load_callable(spec, "episode.health_check"), Runner()
    slow = f"The health check {spec} took longer than episode.timeout ({config.episode.timeout:g} s)."
    try:
        healthy = runner.call(lambda: runner.resolve(function()), config.episode.timeout, slow)
    except TimeLimitReached:
        raise RunError(slow) from None
    except Exception as error:  # The user's code.
        raise RunError(f"The health check raised {describe_exception(error, function)}.") from error
    finally:
        runner.close()
    if healthy is not None and not healthy:
        raise RunError(f"The health check {spec} returned {healthy!r:.60}.")


def read_data(config: Config) -> tuple[list[Task], list[Task]]:
    """The training tasks and the held-out ones."""
    data, held_out = config.data, config.eval
    tasks = read_tasks(data.path, prompt_column=data.prompt_column, split=data.split, subset=data.subset)
    if data.task_ids is not None:
        tasks = select_tasks(tasks, data.task_ids)
    eval_tasks = []
    if held_out.path:
        subset = held_out.subset or (data.subset if held_out.path == data.path else None)
        try:
            eval_tasks = read_tasks(
                held_out.path, prompt_column=data.prompt_column, split=held_out.split, subset=subset
            )
        except InputError as error:
            raise InputError(re.sub(r"(?<= )data\.(path|split|subset)\b", r"eval.\1", str(error))) from error
    elif held_out.holdout:
        if held_out.holdout >= len(tasks):
            raise InputError(
                f"eval.holdout ({held_out.holdout}) leaves none of the {len(tasks)} tasks to train on. "
                "Lower it, or set eval.holdout=null."
            )
        # By a hash of the id: files are often sorted by topic or difficulty, so the last rows are no sample.
        ranked = sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())
        eval_tasks = ranked[: held_out.holdout]
        eval_ids = {task.id for task in eval_tasks}
        tasks = [task for task in tasks if task.id not in eval_ids]
    return tasks, eval_tasks[: held_out.max_tasks]
