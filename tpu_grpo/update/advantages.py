"""Group-relative advantages (Shao et al., 2024, section 4.1.2)."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpu_grpo.records import Episode, are_equal

_EPSILON = 1e-4


def group_advantages(
    rewards: Sequence[float | None] | ArrayLike, num_generations: int, scale: str = "group", baseline: str = "mean"
) -> NDArray[np.float32]:
    """Each reward less its baseline, flat in and flat out; a group is `num_generations` in a row.

    The baseline is the group's `mean`, or that of its other rewards (`leave_one_out`).
    `scale` divides by the sample deviation (+ 1e-4) of the rewards of the `group` or the `batch`, or by
    nothing (`none`). None or NaN is unscored: it gets 0, and counts in no mean or deviation.
    """
    if scale not in ("group", "batch", "none"):
        raise ValueError(f"scale must be 'group', 'batch' or 'none', not {scale!r}.")
    if baseline not in ("mean", "leave_one_out"):
        raise ValueError(f"baseline must be 'mean' or 'leave_one_out', not {baseline!r}.")
    flat = np.asarray(rewards, np.float64)
    if flat.ndim != 1 or num_generations < 1 or flat.size % num_generations:
        raise ValueError(f"Rewards of shape {flat.shape} are not a flat list of groups of {num_generations}.")
    if np.isinf(flat).any():
        raise ValueError(f"Reward {np.flatnonzero(np.isinf(flat))[0]} is infinite.")
    groups = flat.reshape(-1, num_generations)
    advantages, deviation = _centre(groups)
    if baseline == "leave_one_out":  # r - (n mean - r) / (n - 1) = (r - mean) n / (n - 1)
        count = np.count_nonzero(~np.isnan(groups), axis=1, keepdims=True)
        advantages *= count / np.maximum(count - 1, 1)
    if scale == "batch":
        deviation = _centre(flat[None])[1]
    if scale != "none":
        advantages /= deviation + _EPSILON
    return advantages.ravel().astype(np.float32)


def standardised_totals(
    episodes: Sequence[Episode], weights: Mapping[str, float], num_generations: int
) -> list[float | None]:
    """Each episode's weighted sum of its rewards, each first standardised within its group."""
    totals = np.zeros(len(episodes))
    for name, weight in weights.items():
        totals += weight * group_advantages([episode.reward_parts.get(name) for episode in episodes], num_generations)
    return [None if episode.reward is None else total for episode, total in zip(episodes, totals, strict=True)]


def _centre(rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    scored = ~np.isnan(rows)
    count = scored.sum(axis=1, keepdims=True)
    # Equal rewards give exactly 0. Adam would take a whole step on their rounding.
    differ = np.array([not are_equal(row[known].tolist()) for row, known in zip(rows, scored, strict=True)], bool)
    shifted = np.where(
        scored & differ[:, None], rows - rows.max(axis=1, keepdims=True, where=scored, initial=-np.inf), 0
    )
    centred = np.where(scored, shifted - shifted.sum(axis=1, keepdims=True) / np.maximum(count, 1), 0)
    return centred, np.sqrt((centred**2).sum(axis=1, keepdims=True) / np.maximum(count - 1, 1))
