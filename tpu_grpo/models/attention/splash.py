"""Tree attention on a TPU: JAX's splash kernel, given only the distinct blocks that the mask hides in part.

Splash's own builder takes a run-time mask only as a dense array, so its tables are made here.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as upstream
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Float, Int

from tpu_grpo.models.attention.mask import ATTENTION_RESULT, TreeMask
from tpu_grpo.models.pieces import TURN_TOKENS, count_pieces

_SKIPPED, _PARTIAL, _FULL = 0, 1, 2  # splash's codes in `MaskInfo.block_mask`


class Plan(NamedTuple):
    """One pack's mask as splash reads it."""

    by_query: MaskInfo  # for the output, and the queries' gradient
    by_key: MaskInfo  # for the gradients of keys and values
    fits: Bool[Array, "1"]  # whether the list holds every pattern; if not, the plan must not be used


def capacity(blocks: int, windowed: bool) -> int:
    """The length of the list of patterns for a pack of n blocks. Without a window, no tree needs more than 4n - 5.

    The diagonal and the blocks just under it are 2n - 1. For the rest, draw an arc from key block j to query block
    i >= j + 2 if the subtree of a key in j ends in i. Subtrees nest, so arcs do not cross, and there are at most
    n - 2. Down a key block's column, each arc brings at most two patterns: its own, and one that repeats over all
    the query blocks between the arc before and this one. Past the last arc nothing is visible.

    A window's edge crosses about three more blocks for each query block, but some trees make it cross most of them.
    """
    bound = max(4 * blocks - 5, 1)
    if windowed:
        bound += 4 * blocks
    return min(bound, blocks * (blocks + 1) // 2)


def can_overflow(blocks: int, windowed: bool) -> bool:
    """Whether some tree has more patterns than `capacity` allows for."""
    return windowed and capacity(blocks, windowed) < blocks * (blocks + 1) // 2


def plan(mask: TreeMask) -> Plan:
    """Lists the mask's patterns, and tells each step of the kernels' grids what to run and what to fetch."""
    blocks = len(mask.end)
    runs, full, repeats = mask.table()
    partial = runs & ~full
    kind = jnp.where(partial, _PARTIAL, jnp.where(full, _FULL, _SKIPPED))

    # Patterns are numbered down each key block's column, so a block that repeats keeps the number of the one above.
    is_new = (partial & ~repeats).T
    slot = jnp.cumsum(is_new).reshape(blocks, blocks).T - 1
    length = capacity(blocks, mask.window is not None)
    key_blocks, query_blocks = jnp.nonzero(is_new, size=length)
    patterns = jax.vmap(mask.block)(query_blocks, key_blocks)

    def info(data: Array, slots: Array, patterns: Array) -> MaskInfo:
        # The three tables live in scalar memory, which is small. Their first axis is one mask for all heads.
        return MaskInfo(
            data_next=data[None].astype(jnp.int16),
            mask_next=slots[None].astype(jnp.int16),
            block_mask=kind[None].astype(jnp.int8),
            partial_mask_blocks=patterns,
            q_sequence=None,
        )

    # One grid walks the whole table for each head. The other walks one column for each head, then the next column.
    next_key = _upcoming(runs.ravel()).reshape(blocks, blocks) % blocks
    next_slot = slot.ravel()[_upcoming(partial.ravel())].reshape(blocks, blocks)
    down_columns = jax.vmap(_upcoming, in_axes=1, out_axes=1)
    next_slot_in_column = jnp.take_along_axis(slot, down_columns(partial), axis=0)
    return Plan(
        by_query=info(next_key, next_slot, patterns),
        by_key=info(down_columns(runs), next_slot_in_column, patterns.swapaxes(1, 2)),
        fits=(is_new.sum() <= length)[None],
    )


def attend(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    plan: Plan,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    """Attention over one pack. `interpret` runs the kernel without a TPU, slowly."""
    size = len(q) // plan.by_query.block_mask.shape[-1]  # type: ignore[union-attr]
    # The fused backward kernel is left off: it keeps a copy of the queries' gradient for each key block.
    sizes = upstream.BlockSizes(
        block_q=size, block_kv=size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
    )
    kernel = upstream.SplashAttentionKernel(
        fwd_mask_info=plan.by_query,
        dq_mask_info=plan.by_query,
        dkv_mask_info=plan.by_key,
        block_sizes=sizes,
        is_mqa=False,
        save_residuals=False,
        mask_value=upstream.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=ATTENTION_RESULT,
        mask_function=None,
        interpret=interpret,
    )
    by_head = [x.swapaxes(0, 1) for x in (q, k, v)]
    turns = math.gcd(k.shape[1], count_pieces(len(q), TURN_TOKENS))
    if turns == 1:
        return jnp.swapaxes(kernel(*by_head), 0, 1)  # type: ignore[arg-type]
    output = jax.lax.map(lambda qkv: kernel(*qkv), [x.reshape(turns, -1, *x.shape[1:]) for x in by_head])
    return output.reshape(-1, *output.shape[2:]).swapaxes(0, 1)


def _upcoming(needed: Bool[Array, " steps"]) -> Int[Array, " steps"]:
    """For each step, the first needed one from there on, or else the last needed one.

    Pallas fetches a block only when its index changes, so a step that points there fetches nothing of its own.
    """
    steps = jnp.arange(len(needed))
    last_needed = jnp.where(needed, steps, 0).max()
    return jax.lax.cummin(jnp.where(needed, steps, last_needed), reverse=True)
