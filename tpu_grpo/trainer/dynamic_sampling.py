"""The choices of dynamic sampling (Yu et al., 2025): how far to draw, when to score, and when to stop."""

import math
from collections.abc import Collection, Mapping

from tpu_grpo.records import Group, are_equal

_FIRST_RATE = 0.5
_MARGIN = 2.0
"""Standard deviations. A task that is drawn late ends late, and the step would wait for that second tail."""


def is_kept(group: Group, deciding_reward: str | None) -> bool:
    """Whether the group's total rewards differ, and so do those of `rl.dynamic_sampling_reward`, if that is set."""
    if group.has_equal_rewards:
        return False
    if deciding_reward is None:
        return True
    return not are_equal(episode.reward_parts.get(deciding_reward) for episode in group.episodes)


class Search:
    """Looks for the first `wanted` groups that `is_kept` accepts, among at most `cap`. Groups go by their draw.

    The result follows from the draw order alone. Taking the first groups to finish would favour short answers.
    `rate` is the share that earlier steps kept, and decides only how much is sampled ahead.
    """

    def __init__(self, wanted: int, cap: int, rate: float | None, deciding_reward: str | None) -> None:
        self._wanted, self._cap, self._rate, self._deciding_reward = wanted, cap, rate, deciding_reward
        self.drawn = 0
        """How many groups are in the search. It falls when the last ones can no longer be needed."""
        self.finished: dict[int, Group] = {}
        """Sampled, and not yet taken for scoring."""
        self._scoring: set[int] = set()
        self._scored: dict[int, Group] = {}
        self._kept: set[int] = set()

    def draw_more(self) -> int:
        """Counts in as many more tasks as make it likely that the unscored groups fill the batch, and returns that."""
        before, missing = self.drawn, self._wanted - len(self._kept)
        earlier = _FIRST_RATE if self._rate is None else self._rate
        rate = (earlier * self._wanted + len(self._kept)) / (self._wanted + len(self._scored))

        def likely_kept(count: int) -> float:
            return count * rate - _MARGIN * math.sqrt(count * rate * (1 - rate))

        while missing > 0 and self.drawn < self._cap and likely_kept(self.drawn - len(self._scored)) < missing:
            self.drawn += 1
        return self.drawn - before

    def should_score(self) -> bool:
        """Whether half a batch has finished, or all that was drawn, or groups that might end the search.

        A call of the rewards may cost much the same whatever its size, so there should be few.
        """
        unscored = self._scoring.union(self.finished)
        all_finished = len(self._scored) + len(unscored) == self.drawn
        return 2 * len(self.finished) >= self._wanted or all_finished or self._is_decided(hoped=unscored)

    def take_finished(self) -> dict[int, Group]:
        """The groups to score now, in draw order."""
        taken, self.finished = dict(sorted(self.finished.items())), {}
        self._scoring = set(taken)
        return taken

    def record(self, scored: Mapping[int, Group]) -> None:
        """Takes those groups back with their rewards, and drops every draw after a full batch."""
        self._scoring = set()
        self._scored |= scored
        self._kept.update(number for number, group in scored.items() if is_kept(group, self._deciding_reward))
        if len(self._kept) >= self._wanted:
            self._kept = set(sorted(self._kept)[: self._wanted])
            self.drawn = max(self._kept) + 1
            self._scored = {number: group for number, group in self._scored.items() if number < self.drawn}
            self.finished = {number: group for number, group in self.finished.items() if number < self.drawn}

    def first_batch(self) -> list[Group]:
        """The first `wanted` groups once all of them are scored, and none until then."""
        first = [self._scored[number] for number in range(self._wanted) if number in self._scored]
        return first if len(first) == self._wanted else []

    def is_over(self) -> bool:
        """Whether the batch is certain, or all that the cap allows is scored."""
        return self._is_decided(hoped=())

    def used(self) -> list[Group]:
        """At the end: the kept groups, and the discarded ones among them."""
        return [self._scored[number] for number in range(self.drawn)]

    def next_rate(self) -> float:
        """At the end: the rate for the next step, in which each step counts half as much as the one after it."""
        rate = len(self._kept) / self.drawn
        return rate if self._rate is None else (rate + self._rate) / 2

    def _is_decided(self, hoped: Collection[int]) -> bool:
        """Whether the search needs no other group, supposing that the `hoped` ones are all kept."""
        kept = 0
        for number in range(self._cap):
            if number not in self._scored and number not in hoped:
                return False
            if number in self._kept or number in hoped:
                kept += 1
            if kept == self._wanted:
                break
        return True
