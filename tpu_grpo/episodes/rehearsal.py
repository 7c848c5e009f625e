"""The start of some episodes, played with no model, to see what a player asks and whether it fails."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpu_grpo.episodes.driver import Call, play_all
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.records import Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.tasks.prompts import PromptBuilder

_NO_LIMITS = Limits(budget=1 << 40, context=1 << 40)  # so that a prompt that is too long can be measured


@dataclass(frozen=True)
class Rehearsal:
    """How far one episode came."""

    task: Task
    opening: list[int] | None  # its first prompt; None if it never called the model
    error: str | None


class _FarEnough(Exception):
    """Ends an episode that is waiting for the model."""


def rehearse(player: Player, task: Task, prompts: PromptBuilder, timeout: float, reply: str | None) -> Rehearsal:
    """Plays up to the first call of the model. Given a `reply` to that call, it plays on to the second."""
    openings: list[list[int]] = []

    def sample(calls: Sequence[Call]) -> list[Sample]:
        (call,) = calls
        openings.append(call.prompt)
        if reply is None or call.turn > 0:
            raise _FarEnough
        tokens = np.array(prompts.encode_text(reply)[: call.max_tokens], np.int32)
        return [Sample(tokens, np.zeros(len(tokens), np.float32), "stop")]

    error = None
    with contextlib.suppress(_FarEnough):
        (episode,) = play_all(player, [task], prompts, _NO_LIMITS, timeout, sample)
        error = episode.error
    if not openings:
        return Rehearsal(task, None, error or "it never called the model")
    return Rehearsal(task, openings[0], error)


def longest_addition(rehearsals: Sequence[Rehearsal], prompts: PromptBuilder) -> int:
    """The most tokens that the player added to a task's own prompt: its tools, instructions or first observation."""
    added = [len(each.opening) - len(prompts.encode(each.task)) for each in rehearsals if each.opening]
    return max([0, *added])
