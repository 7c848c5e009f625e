"""A step's mini-batches: which groups each has, what their tokens weigh, and what is measured on them. Host code."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tpu_grpo.records import Episode, Group, Trajectory
from tpu_grpo.update.packing import Packs
from tpu_grpo.update.scoring import Terms


@dataclasses.dataclass
class MiniBatch:
    """What one optimiser step is computed from: micro-batches of `packs`, each with its `terms`."""

    packs: list[Packs]
    terms: list[Terms]
    episodes: list[tuple[Trajectory, ...]]  # those that were packed
    indices: NDArray[np.intp]  # theirs among the step's, group after group

    def scored(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Given an array for each micro-batch, the values at the scored tokens, as a flat array."""
        return np.concatenate([array[packs.episode >= 0] for array, packs in zip(arrays, self.packs, strict=True)])

    def keep_old_logprobs(self, logprobs: Sequence[np.ndarray]) -> None:
        """Records the old policy's logprobs, an array for each micro-batch."""
        self.terms = [terms._replace(old_logp=logp) for terms, logp in zip(self.terms, logprobs, strict=True)]

    def gaps(self) -> dict[int, NDArray[np.float32]]:
        """How far each sampled token's old logprob is from the sampler's, by its episode's index in the step."""
        gaps = self.scored([np.abs(t.old_logp - p.sampler_logp) for t, p in zip(self.terms, self.packs, strict=True)])
        owners = self.scored([packs.episode for packs in self.packs])
        starts = np.flatnonzero(np.diff(owners, prepend=-1))  # an episode's tokens are listed together, in order
        return dict(zip(self.indices[owners[starts]].tolist(), np.split(gaps, starts[1:]), strict=True))


@dataclasses.dataclass(frozen=True)
class Batch:
    """A step's packed mini-batches, in training order. Those with nothing to compute are only counted."""

    groups: Sequence[Group]
    minibatches: list[MiniBatch]
    num_empty: int
    learns: bool  # if not, there is one mini-batch, which only measures the logprob gap
    counts: dict[str, float]


def divide(num_groups: int, minibatches: int, prompts_per_step: int, seed: Sequence[int]) -> list[NDArray[np.intp]]:
    """The indices of each mini-batch's groups. A step that is short of groups has fewer mini-batches."""
    count = min(minibatches, math.ceil(num_groups * minibatches / prompts_per_step))
    # RandomState's stream is frozen across NumPy versions, so an upgrade cannot reorder a run. It takes 32-bit words.
    words = [half for word in seed for half in divmod(word, 2**32)]
    order = np.random.RandomState(words).permutation(num_groups)
    return [np.sort(part) for part in np.array_split(order, count)]


def joined_metrics(batch: Batch, passes: Sequence[Sequence[dict[str, float]]]) -> dict[str, float]:
    """The step's metrics, from those of each mini-batch's gradient passes."""
    tokens = np.array([sum((packs.episode >= 0).sum() for packs in part.packs) for part in batch.minibatches])
    metrics = {}
    for key in passes[0][0]:
        means = np.array([np.mean([one_pass[key] for one_pass in history]) for history in passes])
        if key == "updated":
            metrics[key] = float(means.sum() / (len(means) + batch.num_empty))
        elif key in ("loss", "grad_norm", "learning_rate"):
            metrics[key] = float(means.mean())
        else:  # a mean over tokens
            metrics[key] = float(means @ (tokens / tokens.sum()))
    return metrics


def token_weights(
    groups: Sequence[Sequence[Episode]], averaging: str, max_completion_tokens: int, mask_truncated: bool
) -> NDArray[np.float64]:
    """The weight of one sampled token of each episode, group after group.

    A masked episode leaves the denominators too.
    """
    lengths = np.array([[0 if mask_truncated and e.truncated else e.num_sampled for e in group] for group in groups])
    counted = lengths > 0
    denominator = {
        "token": lengths.sum(),
        "episode": counted.sum() * lengths,
        "prompt": counted.any(axis=1).sum() * lengths.sum(axis=1, keepdims=True),
        "constant": counted.sum() * max_completion_tokens,
    }[averaging]
    return np.where(counted, 1 / np.maximum(denominator, 1), 0.0).ravel()


def episodes_to_compute(
    needed: NDArray[np.bool_], has_tokens: NDArray[np.bool_], num_generations: int
) -> NDArray[np.intp]:
    """The needed episodes, and at least one whole group, so that every step measures the logprob gap."""
    groups = needed.reshape(-1, num_generations).copy()
    # The group with the most needed episodes costs least to complete. One with no tokens measures nothing.
    measurable = has_tokens.reshape(groups.shape).any(axis=1)
    merit = groups.sum(axis=1) + np.where(measurable, 1, 0)
    groups[merit.argmax()] = True
    return np.flatnonzero(groups)
