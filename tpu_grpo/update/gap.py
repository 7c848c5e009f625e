"""The gap check: the sampler's logprobs against the trainer's, over the step and in each sample. Host code."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpu_grpo.errors import RunError
from tpu_grpo.records import Episode, Group

GAP_LIMITS = {"float32": 2e-3, "bfloat16": 0.08}
"""Nats a token, on average. Rounding stays well below these; a wrong mask or RoPE base goes above."""

_MOST_NAMED = 4

type Gaps = Mapping[int, NDArray[np.floating]]
"""Those of each computed episode's tokens, by its index in the step, group after group."""


class Corrupt(NamedTuple):
    """A sample that the trainer's model would not have drawn so."""

    group: int
    member: int
    task_id: str
    largest_gap: float

    def __str__(self) -> str:
        place = f"sample {self.member} of group {self.group}"
        return f"{place} (task {self.task_id!r}, off by up to {self.largest_gap:.3g} nats)"


class CorruptSamples(RunError):
    """A few of the step's samples are corrupt, and the others are sound. No weight has changed."""

    def __init__(self, samples: Sequence[Corrupt], metrics: dict[str, float]) -> None:
        super().__init__(f"The sampler and the trainer disagree on {named(samples)}.")
        self.samples, self.metrics = samples, metrics


def strain(gaps: NDArray[np.floating], limit: float) -> float:
    """How far one sample's gaps go towards making it corrupt, which it is above 1, or at nan.

    Each token may be off by twice the limit on the mean. What any stretch of tokens has beyond that must stay within
    an allowance, which grows with the sample's length, as the worst of its rounding errors does.
    """
    excess = np.cumsum(gaps - 2 * limit, dtype=np.float64)
    worst_stretch = (excess - np.minimum.accumulate(np.minimum(excess, 0))).max()
    return float(worst_stretch / (6 * limit * (1 + math.log(len(gaps)))))


def corrupt_samples(gaps: Gaps, groups: Sequence[Group], limit: float) -> dict[int, Corrupt]:
    """Those whose gaps rounding does not explain, by their index."""
    corrupt = {}
    for index, found in sorted(gaps.items()):
        if not strain(found, limit) <= 1:
            group, member = divmod(index, len(groups[0].episodes))
            corrupt[index] = Corrupt(group, member, groups[group].task.id, float(found.max()))
    return corrupt


def check_gap(gaps: Gaps, groups: Sequence[Group], limit: float) -> dict[str, float]:
    """The gap's metrics, over all the tokens.

    Raises CorruptSamples if a few are corrupt. If many are, or the others' mean is above `limit`, the run must stop.
    """
    every = np.concatenate(list(gaps.values()))
    metrics = {
        "logprob_gap/mean": float(every.mean()),
        "logprob_gap/max": float(every.max()),
        "logprob_gap/tokens": every.size,
    }
    by_index = corrupt_samples(gaps, groups, limit)
    corrupt, sound = list(by_index.values()), [found for index, found in gaps.items() if index not in by_index]
    if not sound or len(corrupt) > 1 + len(gaps) // 8 or np.concatenate(sound).mean() > limit:
        which = f" Of {len(gaps)} samples, {len(corrupt)} are far off: {named(corrupt)}." if corrupt else ""
        raise RunError(
            f"The sampler and the trainer disagree by {every.mean():.3g} nats a token on average (largest "
            f"{every.max():.3g}, over {every.size} tokens); the limit is {limit:g}.{which} No update was "
            "applied. Likely causes: the sampler has stale or unmapped weights; it uses another "
            "temperature, top-k or top-p; the two read the model's config (RoPE, dtype) differently; or, "
            "if the gap is nan, the weights have diverged. To accept the gap, raise rl.max_logprob_gap."
        )
    if corrupt:
        raise CorruptSamples(corrupt, metrics)
    return metrics


def without(groups: Sequence[Group], samples: Sequence[Corrupt]) -> list[Group]:
    """The groups with an empty, unscored episode for each of these. Neither its tokens nor its reward then count."""
    places = {(sample.group, sample.member) for sample in samples}
    kept = []
    for i, group in enumerate(groups):
        episodes = tuple(Episode(()) if (i, j) in places else each for j, each in enumerate(group.episodes))
        kept.append(dataclasses.replace(group, episodes=episodes))
    return kept


def named(samples: Sequence[Corrupt]) -> str:
    """The first few, for a message."""
    more = f"; and {len(samples) - _MOST_NAMED} more" if len(samples) > _MOST_NAMED else ""
    return "; ".join(map(str, samples[:_MOST_NAMED])) + more
