"""`tpu-grpo check`: what can be known about a run without its weights. No JAX."""

import contextlib
import os
import textwrap
from glob import glob

import numpy as np

from tpu_grpo.episodes.driver import play_all
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.system import terminal
from tpu_grpo.tasks.history import History
from tpu_grpo.trainer.evaluation import usable_eval_tasks
from tpu_grpo.trainer.inputs import Inputs

_TRIED_TASKS = 4


def check(inputs: Inputs) -> None:
    config, tasks = inputs.config, inputs.tasks
    terminal.say(f"{len(tasks):,} training tasks and {len(usable_eval_tasks(inputs)):,} held-out ones.")
    terminal.say(f"The first prompt, as the model sees it:\n{inputs.describe_prompt(tasks[0])}")

    if config.episode.environment and inputs.player:
        _check_environment(inputs, inputs.player)

    lengths, limit = np.array([len(inputs.prompts.encode(task)) for task in tasks]), config.rollout.max_prompt_tokens
    percentiles = ", ".join(f"p{p} {np.percentile(lengths, p, method='higher')}" for p in (50, 90, 95, 99))
    terminal.say(f"Prompt tokens: min {lengths.min()}, {percentiles}, max {lengths.max()}.")
    too_long = np.count_nonzero(lengths > limit)
    terminal.say(f"{too_long:,} prompts exceed rollout.max_prompt_tokens ({limit}), and would be passed over.")

    for column, ids in inputs.rewards.gaps(tasks).items():
        terminal.warn(f"{len(ids):,} tasks have no {column!r}, which a reward reads. The first is {ids[0]!r}.")
    if (
        os.path.isdir(config.model.name)
        and not config.model.maxtext
        and not glob("*.safetensors", root_dir=config.model.name)
    ):
        terminal.warn(f"{config.model.name} has no .safetensors file, which training needs.")

    tried = inputs.built(tasks[:_TRIED_TASKS], History(1), ())
    completions = {"an empty completion": [""] * len(tried), "an unrelated one": ["I do not know."] * len(tried)}
    if all(task.columns.get("answer") is not None for task in tried):
        completions["the row's own answer"] = [str(task.columns["answer"]) for task in tried]
    if config.rewards:
        terminal.say(f"Rewards on the first {len(tried)} tasks:")
    for label, texts in completions.items():
        shown = list(map(_as_played, tried, texts)) if config.episode.played else tried
        scores = inputs.rewards.score(shown, texts)
        for name in scores[0].parts:
            values = ["none" if score.parts[name] is None else f"{score.parts[name]:g}" for score in scores]
            terminal.say(f"  {name} on {label}: {', '.join(values)}")
    if config.rewards and all(score.total is None for score in scores):
        terminal.warn("No reward function gave these tasks a score. Check the columns that they read.")
    elif label == "the row's own answer" and all(score.total == 0 for score in scores):
        terminal.warn("Even the rows' own answers score 0. Check that the rewards suit this data.")
    terminal.say("The config, the data and the rewards are usable.")


def _check_environment(inputs: Inputs, player: Player) -> None:
    """Plays up to the first call of the model."""
    rollout, shown = inputs.config.rollout, []

    def show(calls: dict[int, tuple[list[int], int]], _: int) -> list[Sample]:
        shown.append(calls[0][0])
        raise StopIteration

    limits = Limits(rollout.max_completion_tokens, rollout.total_tokens)
    with contextlib.suppress(StopIteration):
        (seat,) = play_all(player, inputs.tasks[:1], inputs.prompts, limits, inputs.config.episode.timeout, show)
        raise InputError(f"The environment failed on task {inputs.tasks[0].id!r}: {seat.error}")
    text = textwrap.indent(inputs.prompts.decode(shown[0]), "  | ", lambda _: True)
    terminal.say(f"With the environment's first observation, that is {len(shown[0])} tokens:\n{text}")


def _as_played(task: Task, reply: str) -> Task:
    conversation = [*task.messages, {"role": "assistant", "content": reply}]
    return Task(task.id, task.messages, task.columns | {"conversation": conversation})
