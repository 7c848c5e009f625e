"""The JAX sampler's KV cache, and attention over it. Device code."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tpu_grpo.models import softmax
from tpu_grpo.models.decoder import Decoder, matmul
from tpu_grpo.models.sharding import FSDP, TP, ceil_div, constrain

_BLOCK = 64


class Cache(NamedTuple):
    """Stored in blocks of tokens, so that attention reads one contiguous piece at a time."""

    keys: Float[Array, "layers blocks shards rows kv_heads block dim"]
    values: Float[Array, "layers blocks shards rows kv_heads block dim"]

    @staticmethod
    def empty(decoder: Decoder, rows: int, tokens: int, block: int = _BLOCK) -> "Cache":
        """Zeros, with room for `rows` sequences of `tokens` on each shard."""
        a, block = decoder.architecture, min(block, tokens)
        shards = decoder.mesh.shape[FSDP]
        shape = (a.num_layers, ceil_div(tokens, block), shards, rows, a.num_kv_heads, block, a.head_dim)
        return Cache(jnp.zeros(shape, a.dtype), jnp.zeros(shape, a.dtype)).place(decoder)

    @property
    def block(self) -> int:
        """How many tokens one block holds."""
        return self.keys.shape[-2]

    def place(self, decoder: Decoder) -> "Cache":
        """The same cache, with its shards split over `fsdp` and its heads over `tp`."""
        return Cache(*(constrain(x, decoder.mesh, None, None, FSDP, None, TP) for x in self))

    def write(self, layer: Array, row: Array | int, position: Array, k: Array, v: Array) -> "Cache":
        """k and v are `[shards, rows, kv_heads, tokens, dim]`, and stay inside one block."""
        corner = (layer, position // self.block, 0, row, 0, position % self.block, 0)
        keys = jax.lax.dynamic_update_slice(self.keys, k[None, None], corner)
        values = jax.lax.dynamic_update_slice(self.values, v[None, None], corner)
        return Cache(keys, values)

    def attend(
        self,
        partial: softmax.Partial,
        q: Float[Array, "shards rows kv_heads queries dim"],
        layer: Array,
        first_row: Array | int,
        length: Array,
        visible: Callable[[Array], Array],
    ) -> softmax.Partial:
        """Adds the first `length` tokens' keys. `visible` maps their positions to a mask of the scores."""
        size = (1, 1, *q.shape[:3], *self.keys.shape[-2:])

        def visit(i: Array, partial: softmax.Partial) -> softmax.Partial:
            k, v = (jax.lax.dynamic_slice(x, (layer, i, 0, first_row, 0, 0, 0), size)[0, 0] for x in self)
            scores = matmul("drkqh,drksh->drkqs", q, k, jnp.float32)
            mask = visible(i * self.block + jnp.arange(self.block))
            return partial.add(jnp.where(mask, scores, softmax.HIDDEN), v)

        return jax.lax.fori_loop(0, ceil_div(length, self.block), visit, partial)

    def take(self, rows: Array) -> "Cache":
        """The given `[shards, kept]` rows of each shard."""
        take = jax.vmap(lambda x, index: x[:, :, index], in_axes=(2, 0), out_axes=2)
        return Cache(*(take(x, rows) for x in self))
