"""Drawing one token from one row of logits. Both samplers draw here. Device code."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from tpu_grpo.models.sharding import ceil_div, pad_to_multiple

_BLOCK = 256
FORBIDDEN = -1e20
"""The logit of a token that cannot be drawn. It is finite, so that a gradient there is 0, not NaN."""


def token_key(request_key: UInt32[Array, " 2"], index: Int[Array, ""]) -> PRNGKeyArray:
    """The random numbers for the token at this index of a reply."""
    return jax.random.fold_in(jax.random.wrap_key_data(request_key, impl="threefry2x32"), index)


def choose(
    key: PRNGKeyArray,
    logits: Float[Array, " vocab"],
    temperature: Float[Array, ""],
    top_k: int | None = None,
    top_p: float | None = None,
    *,
    axes: tuple[str, ...] = (),
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """A token and its logprob under the distribution that it was drawn from.

    It draws a block of tokens by its mass, and then a token in it, each as the largest of logarithm plus Gumbel noise.
    That takes hundreds of random numbers, not one a token.

    Inside `shard_map`, `axes` names the mesh axes that split the vocabulary, and `logits` is this shard's part. Only
    a few numbers travel, and the token is the one that a single shard would draw. Top-k and top-p need a single shard.
    """
    greedy = temperature == 0
    logits = _truncate(logits / jnp.where(greedy, 1, temperature), top_k, top_p)
    starts = np.arange(jax.lax.psum(1, axes)) * len(logits)  # each shard's first token
    numbers, blocks = _own_blocks(logits, starts, jax.lax.axis_index(axes) if axes else 0)
    block_count = ceil_div(len(starts) * len(logits), _BLOCK)

    # Without the barriers, XLA finds the peak and the total by reading all the logits again.
    peaks = jax.lax.optimization_barrier(blocks.max(axis=1))
    peak = jax.lax.pmax(peaks.max(), axes)
    masses = jax.lax.optimization_barrier(jnp.exp(blocks - peak).sum(axis=1))
    # A block in which a shard starts may have tokens on other shards too.
    on_edge = numbers == np.unique(starts // _BLOCK)[:, None]
    total, edge_masses = jax.lax.psum((masses.sum(), jnp.where(on_edge, masses, 0).sum(axis=1)), axes)
    masses = jnp.where(on_edge.any(axis=0), jnp.where(on_edge, edge_masses[:, None], 0).sum(axis=0), masses)

    outer, inner = jax.random.split(key)
    noise = jax.random.gumbel(outer, (block_count,)).at[numbers].get(mode="clip")
    (block,) = _at_best(jnp.where(greedy, peaks, jnp.log(masses) + noise), (numbers,), axes)
    own_part = jnp.where((numbers == block).any(), blocks[block - numbers[0]], -jnp.inf)
    scores = own_part + jnp.where(greedy, 0, jax.random.gumbel(inner, (_BLOCK,)))
    token, logit = _at_best(scores, (block * _BLOCK + jnp.arange(_BLOCK), own_part), axes)
    return token, logit - peak - jnp.log(total)


def restrict(
    logits: Float[Array, "*batch vocab"], allowed: UInt32[Array, "*batch words"]
) -> Float[Array, "*batch vocab"]:
    """Hides the tokens whose bit is 0, and any past the last bit."""
    size = logits.shape[-1]
    allowed = pad_to_multiple(allowed, ceil_div(size, 32), axis=-1)
    bits = (allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(*allowed.shape[:-1], -1)[..., :size], logits, FORBIDDEN)


def _own_blocks(logits: Array, starts: np.ndarray, shard: Array | int) -> tuple[Array, Array]:
    """The numbers of the blocks that hold this shard's tokens, and their logits, with -inf for other shards' tokens."""
    most_before = int((starts % _BLOCK).max())
    count = ceil_div(most_before + len(logits), _BLOCK)
    first, before = divmod(shard * len(logits), _BLOCK)
    padded = jnp.pad(logits, (most_before, count * _BLOCK - len(logits)), constant_values=-jnp.inf)
    blocks = jax.lax.dynamic_slice_in_dim(padded, most_before - before, count * _BLOCK)
    return first + jnp.arange(count), blocks.reshape(count, _BLOCK)


def _at_best(scores: Array, columns: tuple[Array, ...], axes: tuple[str, ...]) -> list[Array]:
    """Each column's value where the score is highest, over all shards. The first of equal scores wins."""
    best = scores.argmax()
    score, values = scores[best], [column[best] for column in columns]
    if not axes:
        return values
    shard_scores, shard_values = jax.lax.all_gather((score, values), axes)
    return [each[shard_scores.argmax()] for each in shard_values]


def _truncate(logits: Array, top_k: int | None, top_p: float | None) -> Array:
    if top_k is None and top_p is None:
        return logits
    ranked, _ = jax.lax.top_k(logits, min(top_k or len(logits), len(logits)))
    if top_p is not None:
        probabilities = jax.nn.softmax(ranked)
        ranked = jnp.where(jnp.cumsum(probabilities) - probabilities < top_p, ranked, jnp.inf)
    return jnp.where(logits >= ranked.min(), logits, -jnp.inf)
