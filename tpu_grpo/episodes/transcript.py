"""An episode's token ids and its budget. Ids only grow: a sampled id is never decoded and encoded again."""

from dataclasses import dataclass

import numpy as np

from tpu_grpo.records import Trajectory, common_prefix
from tpu_grpo.rollout.requests import Sample


@dataclass(frozen=True)
class Limits:
    """An episode's limits, in tokens."""

    budget: int
    """For all that follows the first prompt, observations included."""
    context: int
    """For the whole episode. A packed row holds at least this."""
    turn: int | None = None


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of the model: its whole prompt, and what was sampled."""

    parent: "Turn | None"  # the turn whose ids this one's prompt extends
    prompt: list[int]
    sample: Sample
    text: str  # of the prompt and the sample, by which a later prompt is recognised as a continuation

    @property
    def ids(self) -> list[int]:
        """The prompt and the sample."""
        return self.prompt + self.sample.tokens.tolist()


class Transcript:
    """A tree of turns. Its size is its number of distinct tokens, which is what it takes of a packed row."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._size = limits, 0
        self.turns: list[Turn] = []
        self.exhausted = False

    def room(self, prompt: list[int]) -> int:
        """How many tokens may be sampled after this prompt. Below 1, the prompt itself does not fit."""
        limits, size = self._limits, self._size + self._new_tokens(prompt)
        spent = size - len(self.turns[0].prompt if self.turns else prompt)
        return min(limits.budget - spent, limits.context - size, limits.turn or limits.budget)

    def continued_by(self, text: str) -> Turn | None:
        """The longest turn whose text starts this prompt's, if any."""
        return max((t for t in self.turns if text.startswith(t.text)), key=lambda t: len(t.text), default=None)

    def add(self, turn: Turn) -> None:
        """Records a turn, and counts its new tokens against the limits."""
        self._size += self._new_tokens(turn.prompt) + len(turn.sample.tokens)
        self.turns.append(turn)

    def trajectories(self, policy_version: int) -> tuple[Trajectory, ...]:
        """One a branch. A turn that several branches share is trained on in the first."""
        parents, trained, found = {turn.parent for turn in self.turns}, set(), []
        for leaf in (turn for turn in self.turns if turn not in parents):
            tokens = np.array(leaf.ids, np.int32)
            sampled, logprobs = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.float32)
            turn: Turn | None = leaf
            while turn and turn not in trained:
                span = slice(len(turn.prompt), len(turn.prompt) + len(turn.sample.tokens))
                sampled[span], logprobs[span] = True, turn.sample.logprobs
                trained.add(turn)
                turn = turn.parent
            ran_out = self.exhausted and leaf is self.turns[-1]
            found.append(
                Trajectory(tokens, sampled, logprobs, "length" if ran_out else leaf.sample.stop_reason, policy_version)
            )
        return tuple(found)

    def _new_tokens(self, prompt: list[int]) -> int:
        ids = np.array(prompt, np.int32)
        return len(ids) - max((common_prefix(ids, np.array(turn.ids, np.int32)) for turn in self.turns), default=0)
