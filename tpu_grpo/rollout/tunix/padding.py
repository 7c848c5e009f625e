"""The one place where ragged rows become arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray


def pad_logprobs(
    rows: Sequence[ArrayLike | None] | NDArray[np.floating] | None, completion_mask: ArrayLike
) -> NDArray[np.float32]:
    """Ragged logprobs as float32 of the mask's shape: value k of row i goes to [i, k], or 0 where masked.

    Raises ValueError, naming the row, where the mask asks for a value that is missing or not finite.
    A zero in its place would claim probability 1, and corrupt the importance ratio.
    """
    mask = np.asarray(completion_mask) != 0
    if mask.ndim != 2:
        raise ValueError(f"completion_mask must have the shape [B, T], not {mask.shape}.")
    rows = [] if rows is None else rows
    count = len(rows)
    if count != len(mask):
        absent = f": row {count} is missing" if count < len(mask) else ""
        raise ValueError(f"There are {count} rows of logprobs for a mask of {len(mask)} rows{absent}.")
    padded = np.full(mask.shape, np.nan, np.float32)
    for i in range(count):
        values = np.asarray([] if rows[i] is None else rows[i], np.float32)
        if values.ndim != 1:
            raise ValueError(f"Logprob row {i} must be a flat list of numbers, not of shape {values.shape}.")
        padded[i, : len(values)] = values[: mask.shape[1]]
        bad = np.flatnonzero(mask[i] & ~np.isfinite(padded[i]))
        if len(bad):
            found = f"is {values[bad[0]]}" if bad[0] < len(values) else f"has only {len(values)} values"
            raise ValueError(f"The mask asks for position {bad[0]} of logprob row {i}, which {found}.")
    return np.where(mask, padded, np.float32(0))


def length_mask(lengths: Sequence[int] | NDArray[np.integer], width: int | None = None) -> NDArray[np.bool_]:
    """`[rows, width]`, True in each row's first `length` places. The width defaults to the longest row's."""
    if width is None:
        width = max(lengths, default=0)
    return np.arange(width) < np.reshape(lengths, (-1, 1))


def mask_extent(mask: ArrayLike) -> NDArray[np.intp]:
    """Each row's length up to its last 1. Tokens under an earlier 0, such as a tool's reply, are real."""
    flags = np.asarray(mask) != 0
    return np.where(flags, np.arange(1, flags.shape[1] + 1), 0).max(axis=1, initial=0)


def pad_tokens(rows: Sequence[Sequence[int]], width: int, pad_id: int, *, left: bool = False) -> NDArray[np.int32]:
    """Ragged ids as `[rows, width]`, padded on the right unless `left`. No row may be longer than that."""
    padded = np.full((len(rows), width), pad_id, np.int32)
    for target, row in zip(padded, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return padded
