"""Attention under the prefix-tree mask: query i sees key j exactly when j <= i < end[j].

Both kernels skip the blocks that the mask hides wholly, so a row costs what its paths cost.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from tpu_grpo.models import sharding, softmax
from tpu_grpo.models.decoder import matmul

_XLA_BLOCK = 128
SPLASH_BLOCK = 512
"""The largest side of a block in the TPU kernel, in tokens."""


def tree_attention(
    q: Float[Array, "rows tokens heads dim"],
    k: Float[Array, "rows tokens kv_heads dim"],
    v: Float[Array, "rows tokens kv_heads dim"],
    end: Int[Array, "rows tokens"],
    mesh: Mesh,
    kernel: Callable[[Array, Array, Array, Array], Array] | None = None,
) -> Float[Array, "rows tokens heads dim"]:
    """Each data shard attends over its one row, and each tensor shard over its heads. q is already scaled."""
    default_kernel = splash_attention if sharding.platform(mesh) == "tpu" else blocked_attention
    run = kernel or default_kernel
    heads = sharding.fit(mesh, k.shape, (sharding.FSDP, None, sharding.TP))
    return jax.shard_map(
        lambda *row: run(*(x.squeeze(0) for x in row))[None],
        mesh=mesh,
        in_specs=(heads, heads, heads, PartitionSpec(sharding.FSDP)),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, end)


def tree_mask(
    queries: Int[Array, " queries"], keys: Int[Array, " keys"], end: Int[Array, " keys"]
) -> Bool[Array, "queries keys"]:
    """Whether each query sees each key. Both are indices in the row; `end` is the index past each key's subtree."""
    return (keys <= queries[:, None]) & (queries[:, None] < end)


def splash_attention(q: Array, k: Array, v: Array, end: Array, interpret: bool = False) -> Array:
    """The TPU kernel. The row's length is a multiple of 128."""
    size, index = math.gcd(len(end), SPLASH_BLOCK), jnp.arange(len(end))
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks = splash.BlockSizes(**{f"block_{name}": size for name in names})  # type: ignore[arg-type]
    mask = tree_mask(index, index, end)[None]
    built = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
    # JAX 0.11.0 turns this flag into a tracer when the kernel is built under jit.
    infos = [info._replace(is_dynamic_mask=True) for info in built.tree_flatten()[0]]
    kernel = splash.SplashAttentionKernel(*infos, **built.kwargs)
    return jnp.swapaxes(kernel(*(x.swapaxes(0, 1) for x in (q, k, v))), 0, 1)  # type: ignore[arg-type]


@jax.custom_vjp
def blocked_attention(q: Array, k: Array, v: Array, end: Array) -> Array:
    """Flash attention in plain XLA. Its loops have run-time lengths, hence the hand-written gradient."""
    return _forward(q, k, v, end)[0]


class _Blocks:
    """A row cut into blocks of `[kv_heads, queries of that head, dim]`, and which pairs of them to visit."""

    def __init__(self, end: Array, kv_heads: int) -> None:
        self.size, self.kv_heads = math.gcd(len(end), _XLA_BLOCK), kv_heads
        self.end = end.reshape(-1, self.size)
        self.index = jnp.arange(len(self.end))
        visible = tree_mask(self.index * self.size, self.index * self.size, self.end.max(axis=1))
        self.order, self.count = jnp.argsort(~visible, axis=1), visible.sum(axis=1)

    def split(self, x: Array) -> Array:
        x = x.reshape(len(self.end), self.size, self.kv_heads, -1, x.shape[-1])
        return x.transpose(0, 2, 3, 1, 4).reshape(len(self.end), self.kv_heads, -1, x.shape[-1])

    def join(self, x: Array, like: Array) -> Array:
        x = x.reshape(len(self.end), self.kv_heads, -1, self.size, x.shape[-1])
        return x.transpose(0, 3, 1, 2, 4).reshape(like.shape).astype(like.dtype)

    def scores(self, q: Array, k: Array, i: Array, j: Array) -> Array:
        queries = i * self.size + jnp.arange(q.shape[1]) % self.size
        mask = tree_mask(queries, j * self.size + jnp.arange(self.size), self.end[j])
        return jnp.where(mask, matmul("kqh,ksh->kqs", q, k, jnp.float32), softmax.HIDDEN)


def _forward(q: Array, k: Array, v: Array, end: Array) -> tuple[Array, tuple[Array, ...]]:
    blocks = _Blocks(end, k.shape[1])
    keys, values = blocks.split(k), blocks.split(v)

    def attend(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        i, queries = inputs

        def visit(n: Array, partial: softmax.Partial) -> softmax.Partial:
            j = blocks.order[i, n]
            return partial.add(blocks.scores(queries, keys[j], i, j), values[j])

        result = jax.lax.fori_loop(0, blocks.count[i], visit, softmax.Partial.empty(queries.shape))
        return result.output(), result.peak + jnp.log(result.mass)

    mixed, log_mass = jax.lax.map(attend, (blocks.index, blocks.split(q)))
    output = blocks.join(mixed, q)
    return output, (q, k, v, end, output, log_mass)


def _backward(saved: tuple[Array, ...], d_output: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, end, output, log_mass = saved
    blocks = _Blocks(end, k.shape[1])
    keys, values = blocks.split(k), blocks.split(v)
    baseline = blocks.split(jnp.sum(d_output.astype(jnp.float32) * output, axis=-1, keepdims=True))

    def query_block(d_kv: list[Array], inputs: tuple[Array, ...]) -> tuple[list[Array], Array]:
        i, queries, d_mixed, log_mass, baseline = inputs

        def visit(n: Array, sums: list[Array]) -> list[Array]:
            j, (dq, dk, dv) = blocks.order[i, n], sums
            weights = jnp.exp(blocks.scores(queries, keys[j], i, j) - log_mass)
            d_weights = matmul("kqh,ksh->kqs", d_mixed, values[j], jnp.float32)
            d_scores = (weights * (d_weights - baseline)).astype(q.dtype)
            return [
                dq + matmul("kqs,ksh->kqh", d_scores, keys[j], jnp.float32),
                dk.at[j].add(matmul("kqs,kqh->ksh", d_scores, queries, jnp.float32)),
                dv.at[j].add(matmul("kqs,kqh->ksh", weights.astype(q.dtype), d_mixed, jnp.float32)),
            ]

        dq, *d_kv = jax.lax.fori_loop(0, blocks.count[i], visit, [jnp.zeros(queries.shape), *d_kv])
        return d_kv, dq

    inputs = (blocks.index, blocks.split(q), blocks.split(d_output), log_mass, baseline)
    (dk, dv), dq = jax.lax.scan(query_block, [jnp.zeros(keys.shape), jnp.zeros(values.shape)], inputs)
    return blocks.join(dq, q), blocks.join(dk, k), blocks.join(dv, v), None


blocked_attention.defvjp(_forward, _backward)
