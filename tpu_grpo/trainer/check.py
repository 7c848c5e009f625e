"""What can be known about a run without its weights. No JAX."""

import contextlib
import os
from collections.abc import Sequence
from glob import glob

import numpy as np

from tpu_grpo.config.schema import Config, Model
from tpu_grpo.episodes.driver import play_all
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.system import terminal
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.preparing import ReadyTask
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.trainer.data import usable_eval_tasks
from tpu_grpo.trainer.inputs import load_inputs

_TRIED_TASKS = 4
_OWN_ANSWER = "the row's own answer"


def check(config: Config) -> None:
    """Loads the inputs, and prints what the model would see and how the rewards score. A fault raises."""
    with contextlib.closing(load_inputs(config)) as inputs:
        tasks, prompts = inputs.tasks, inputs.prompts
        eval_tasks = usable_eval_tasks(inputs.eval_tasks, tasks, inputs.preparer)
        terminal.say(f"{len(tasks):,} training tasks and {len(eval_tasks):,} held-out ones.")
        terminal.say(f"The first prompt, as the model sees it:\n{prompts.describe(tasks[0])}")
        if config.episode.environment and inputs.player:
            limits = Limits(config.rollout.max_completion_tokens, config.rollout.total_tokens)
            _show_opening(inputs.player, tasks[0], prompts, limits, config.episode.timeout)
        _show_lengths([len(prompts.encode(task)) for task in tasks], config.rollout.max_prompt_tokens)
        for column, ids in inputs.rewards.gaps(tasks).items():
            terminal.warn(f"{len(ids):,} tasks have no {column!r}, which a reward reads. The first is {ids[0]!r}.")
        _warn_of_missing_weights(config.model)
        first = [ReadyTask(task, prompts.encode(task)) for task in tasks[:_TRIED_TASKS]]
        tried = [ready.task for ready in inputs.preparer.hooked(first, History(1), ())]
        if config.rewards:
            _try_rewards(inputs.rewards, tried, config.episode.played)


def _show_opening(player: Player, task: Task, prompts: PromptBuilder, limits: Limits, timeout: float) -> None:
    """Plays up to the first call of the model."""
    openings = []

    def stop_at_first_call(calls: dict[int, tuple[list[int], int]], _: int) -> list[Sample]:
        prompt, _limit = calls[0]
        openings.append(prompt)
        raise StopIteration

    with contextlib.suppress(StopIteration):
        (episode,) = play_all(player, [task], prompts, limits, timeout, stop_at_first_call)
        raise InputError(f"The environment failed on task {task.id!r}: {episode.error}")
    text = terminal.quoted(prompts.decode(openings[0]))
    terminal.say(f"With the environment's first observation, that is {len(openings[0])} tokens:\n{text}")


def _show_lengths(lengths: Sequence[int], limit: int) -> None:
    percentiles = ", ".join(f"p{p} {np.percentile(lengths, p, method='higher')}" for p in (50, 90, 95, 99))
    terminal.say(f"Prompt tokens: min {min(lengths)}, {percentiles}, max {max(lengths)}.")
    too_long = sum(length > limit for length in lengths)
    terminal.say(f"{too_long:,} prompts exceed rollout.max_prompt_tokens ({limit}), and would be passed over.")


def _warn_of_missing_weights(model: Model) -> None:
    if os.path.isdir(model.name) and not model.maxtext and not glob("*.safetensors", root_dir=model.name):
        terminal.warn(f"{model.name} has no .safetensors file, which training needs.")


def _try_rewards(rewards: RewardCaller, tasks: Sequence[Task], played: bool) -> None:
    completions = {"an empty completion": [""] * len(tasks), "an unrelated one": ["I do not know."] * len(tasks)}
    if all(task.columns.get("answer") is not None for task in tasks):
        completions[_OWN_ANSWER] = [str(task.columns["answer"]) for task in tasks]
    terminal.say(f"Rewards on the first {len(tasks)} tasks:")
    for label, texts in completions.items():
        shown = list(map(_as_played, tasks, texts)) if played else tasks
        scores = rewards.score(shown, texts)
        for name in scores[0].parts:
            values = ["none" if score.parts[name] is None else f"{score.parts[name]:g}" for score in scores]
            terminal.say(f"  {name} on {label}: {', '.join(values)}")
    # These are the scores of the last and best completions.
    if all(score.total is None for score in scores):
        terminal.warn("No reward function gave these tasks a score. Check the columns that they read.")
    elif _OWN_ANSWER in completions and all(score.total == 0 for score in scores):
        terminal.warn("Even the rows' own answers score 0. Check that the rewards suit this data.")


def _as_played(task: Task, reply: str) -> Task:
    conversation = [*task.messages, {"role": "assistant", "content": reply}]
    return Task(task.id, task.messages, task.columns | {"conversation": conversation})
