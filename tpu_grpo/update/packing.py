"""Prefix-tree packing: episodes laid out depth first in rows of a fixed size. Host code.

Token j gets its depth as its position, and end[j], the index just past its subtree, so query i sees key j
exactly when j <= i < end[j]. A trajectory's last token predicts nothing, and is not laid out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32
from numpy.typing import NDArray

from tpu_grpo.records import Trajectory, common_prefix
from tpu_grpo.rollout.grammar import Grammar


class Rows[A](NamedTuple):
    """One micro-batch. `A` is NumPy's array type on the host, and JAX's on the devices.

    The first three arrays are the tree. The rest list the scored tokens, in a list as long as the row.
    """

    tokens: Int[A, "rows tokens"]
    positions: Int[A, "rows tokens"]
    end: Int[A, "rows tokens"]
    source: Int[A, "rows tokens"]  # the index in the row whose hidden state predicts this token
    target: Int[A, "rows tokens"]
    episode: Int[A, "rows tokens"]  # the index in the packed list, or -1 past the end of the row's list
    sampler_logp: Float[A, "rows tokens"]
    allowed: UInt32[A, "rows tokens words"] | None = None  # the grammar's bitmask at each scored token


class _Path(NamedTuple):
    """A trajectory up to its last sampled token."""

    key: bytes
    inputs: NDArray[np.int32]
    scored: NDArray[np.intp]
    trajectory: Trajectory


class _Row:
    """Fills one row of a micro-batch in place."""

    def __init__(self, batch: Rows[np.ndarray], index: int) -> None:
        self.arrays = Rows(*(x[index] for x in batch if x is not None))
        self.size, self.used, self.scored = len(self.arrays.tokens), 0, 0
        self.last: NDArray[np.int32] = np.empty(0, np.int32)
        self.index_at_depth = np.empty(self.size, np.intp)  # of the last path's tokens

    def add(self, episode: int, paths: Sequence[_Path], share: bool) -> bool:
        """Adds the whole episode, or nothing if it does not fit."""
        before = [self.last, *(path.inputs for path in paths)]
        shared = [common_prefix(a, b.inputs) if share else 0 for a, b in zip(before, paths, strict=False)]
        new_tokens = sum(len(path.inputs) for path in paths) - sum(shared)
        new_scored = sum(len(path.scored) for path in paths)
        if self.used + new_tokens > self.size or self.scored + new_scored > self.size:
            return False
        row = self.arrays
        for (_, inputs, scored, trajectory), depth in zip(paths, shared, strict=True):
            start = self.used
            self.used += len(inputs) - depth
            row.tokens[start : self.used] = inputs[depth:]
            row.positions[start : self.used] = np.arange(depth, len(inputs))
            self.index_at_depth[depth : len(inputs)] = np.arange(start, self.used)
            if self.used > start:
                ancestors = self.index_at_depth[:depth]
                row.end[ancestors] = self.used
                row.end[start : self.used] = self.used
                self.last = inputs
            entries = slice(self.scored, self.scored + len(scored))
            row.source[entries] = self.index_at_depth[scored - 1]
            row.target[entries] = trajectory.tokens[scored]
            row.sampler_logp[entries] = trajectory.logprobs[scored]
            row.episode[entries] = episode
            self.scored = entries.stop
        return True


def pack(
    episodes: Sequence[Sequence[Trajectory]], row_tokens: int, rows_per_batch: int = 1, *, share: bool = True
) -> list[Rows[np.ndarray]]:
    """Micro-batches that score each sampled token once. `share=False` is plain packing.

    An episode stays in one row, where its tokens are listed in order. A group that outgrows a row goes on
    in the next one, which repeats the prefix.
    """
    paths = [_paths(episode) for episode in episodes]
    with_samples = [index for index, found in enumerate(paths) if found]
    batches: list[Rows[np.ndarray]] = []
    row, count = None, 0
    # In sorted order a path shares the most with the one just before it, which makes the order depth first.
    for index in sorted(with_samples, key=lambda index: paths[index][0].key):
        if row and row.add(index, paths[index], share):
            continue
        if count % rows_per_batch == 0:
            batches.append(_empty(rows_per_batch, row_tokens))
        row = _Row(batches[-1], count % rows_per_batch)
        count += 1
        if not row.add(index, paths[index], share):
            size = sum(len(path.inputs) for path in paths[index])
            raise ValueError(f"Episode {index} has {size} tokens, and does not fit a row of {row_tokens}.")
    return batches


def _empty(rows: int, size: int) -> Rows[np.ndarray]:
    tokens, positions, end, source, target, episode = np.zeros((6, rows, size), np.int32)
    end[:] = np.arange(1, size + 1)  # a padding token sees only itself
    episode[:] = -1
    return Rows(tokens, positions, end, source, target, episode, np.zeros((rows, size), np.float32))


def with_grammar(
    rows: Rows[np.ndarray], episodes: Sequence[Sequence[Trajectory]], grammar: Grammar
) -> Rows[np.ndarray]:
    """Replays the grammar over each reply of the packed `episodes`. It is large, so make it just before use."""
    allowed = np.full((*rows.target.shape, grammar.words), 0xFFFFFFFF, np.uint32)
    for index in np.unique(rows.episode[rows.episode >= 0]):
        masks = []
        for *_, scored, trajectory in _paths(episodes[index]):
            for position in scored:
                if not trajectory.sampled[position - 1] or trajectory.tokens[position - 1] in grammar.stop_ids:
                    cursor = grammar.cursor()
                masks.append(cursor.allowed())
                cursor.advance(trajectory.tokens[position])
        allowed[rows.episode == index] = masks
    return rows._replace(allowed=allowed)


def _paths(episode: Sequence[Trajectory]) -> list[_Path]:
    paths = []
    for trajectory in episode:
        scored = np.flatnonzero(trajectory.sampled)
        if len(scored):
            inputs = trajectory.tokens[: scored[-1]]
            paths.append(_Path(inputs.tobytes(), inputs, scored, trajectory))
    return sorted(paths, key=lambda path: path.key)
