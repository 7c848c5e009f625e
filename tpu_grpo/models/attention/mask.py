"""The prefix-tree mask of one pack, a block at a time: query i sees key j exactly when j <= i < end[j].

With a window, the key must also lie fewer than `window` positions above the query.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

ATTENTION_RESULT = "attention"
"""The `checkpoint_name` of each kernel's output and log-sum-exp. Remat that saves it runs no forward kernel twice."""


class BlockTable(NamedTuple):
    """What the mask does to each pair of a query block and a key block."""

    runs: Bool[Array, "query_blocks key_blocks"]  # some query sees some key
    full: Bool[Array, "query_blocks key_blocks"]  # every query sees every key
    repeats: Bool[Array, "query_blocks key_blocks"]  # each key is seen by all or none of this block and the one before


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeMask:
    """A depth-first pack, cut into blocks. `end` is the index just past each token's subtree."""

    end: Int[Array, "blocks size"]
    positions: Int[Array, "blocks size"]
    window: int | None = field(metadata={"static": True})

    def block(self, i: Int[Array, ""], j: Int[Array, ""]) -> Bool[Array, "size size"]:
        """Whether each query of block i sees each key of block j."""
        size = self.end.shape[1]
        queries, keys = i * size + jnp.arange(size)[:, None], j * size + jnp.arange(size)
        visible = (keys <= queries) & (queries < self.end[j])
        if self.window is not None:
            visible &= self.positions[i][:, None] - self.positions[j] < self.window
        return visible

    def table(self) -> BlockTable:
        """Classifies every pair of blocks. It takes one query block at a time, so its memory is linear in the pack."""
        blocks, size = self.end.shape
        key_block, last = jnp.arange(blocks)[:, None], self.end - 1
        # The least position among a key's descendants in the block where its subtree ends.
        least_at_end = jax.lax.cummin(self.positions, axis=1).ravel()[last]

        def keys_seen(i: Array) -> tuple[Array, Array]:
            """The keys that some query of block i sees, and those that all of its queries see."""
            by_some = (key_block < i) & (last >= i * size)
            by_all = (key_block < i) & (self.end >= (i + 1) * size)
            if self.window is not None:
                least = jnp.where(by_all, self.positions[i].min(), least_at_end)
                by_some &= least - self.positions < self.window
                by_all &= self.positions[i].max() - self.positions < self.window
            return by_some | (key_block == i), by_all

        def classify(i: Array) -> BlockTable:
            by_some, by_all = keys_seen(i)
            by_some_before, by_all_before = keys_seen(i - 1)
            unchanged = (by_all & by_all_before) | ~(by_some | by_some_before)
            return BlockTable(by_some.any(axis=1), by_all.all(axis=1), unchanged.all(axis=1))

        return jax.lax.map(classify, jnp.arange(blocks))
