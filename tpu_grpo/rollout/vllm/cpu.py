"""The patches that let the real vllm-tpu engine run on JAX's CPU backend, to rehearse a TPU config.

Only the attention kernel is replaced. The scheduler, the models, the cache layout and sampling are vLLM's.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_grpo.errors import InputError
from tpu_grpo.models.attention import softmax

_MAX_POOL_BYTES = 1 << 30


def patch_if_on_cpu() -> None:
    """Does nothing on an accelerator. On a CPU it holds for every engine of the process, since none runs without it."""
    if jax.default_backend() == "cpu":
        _patch()


@functools.cache
def _patch() -> None:
    os.environ.setdefault("SKIP_JAX_PRECOMPILE", "1")
    import vllm.platforms

    if not vllm.platforms.current_platform.is_tpu():
        raise InputError(
            "vLLM has not taken its TPU platform, which it needs to run on a CPU. Import MaskedVllmRollout before "
            "anything imports vLLM, and leave VLLM_PLUGINS unset. tpu_grpo must be installed, since vLLM finds its "
            "plugin through the package's entry points."
        )
    from tpu_inference import utils
    from tpu_inference.kernels.ragged_paged_attention.v3 import kernel, kernel_hd64
    from tpu_inference.layers.common import attention_interface
    from tpu_inference.models.common import model_loader
    from tpu_inference.runner import decode_loop, tpu_runner
    from tpu_inference.worker import tpu_worker

    # A CPU device reports no memory.
    utils.hbm_usage_bytes = lambda devices: [(0, _MAX_POOL_BYTES) for _ in devices]
    tpu_worker.TPUWorker.determine_available_memory = _pool_bytes
    # XLA:CPU rejects the xla_tpu_* options.
    model_loader.get_step_fn_compiler_options = decode_loop.get_step_fn_compiler_options = dict
    # Pallas kernels need a TPU.
    attention_interface.ragged_paged_attention = _paged_attention(kernel.merge_kv, interleaved=True)
    attention_interface.ragged_paged_attention_hd64 = _paged_attention(kernel_hd64.merge_kv, interleaved=False)
    # A CPU device has no coordinates.
    tpu_runner.make_optimized_mesh = lambda shape, names, devices, **_: jax.sharding.Mesh(
        np.reshape(devices, shape), names
    )
    # On CPU device_put aliases a NumPy buffer, and the runner reuses its buffers: silently wrong logprobs.
    tpu_runner.device_array = lambda mesh, *arrays, **options: utils.device_array(
        mesh, *jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arrays), **options
    )


def _pool_bytes(worker: Any) -> int:
    """Room for every sequence at full length, within reason."""
    config = worker.vllm_config
    sequences = (config.scheduler_config.max_num_seqs + 1) * config.sharding_config.total_dp_size
    each = sum(spec.max_memory_usage_bytes(config) for spec in worker.get_kv_cache_spec().values())
    return max(2 * each, min(sequences * each, _MAX_POOL_BYTES))


def _paged_attention(merge_kv: Callable, *, interleaved: bool) -> Callable:
    """The kernel's contract in plain JAX: store the new keys and values in their pages, then attend.

    The kernel starts to read one sequence's pages before it has written another's. So here a page that another
    sequence writes in the same call reads as NaN.
    """

    def attend(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        kv_lens: jax.Array,
        page_indices: jax.Array,
        cu_q_lens: jax.Array,
        distribution: jax.Array,
        sinks: jax.Array | None = None,
        *,
        sm_scale: float = 1.0,
        update_kv_cache: bool = True,
        use_causal_mask: bool = True,
        **options: object,
    ) -> tuple[jax.Array, jax.Array]:
        features = ("sliding_window", "soft_cap", "q_scale", "k_scale", "v_scale")
        if sinks is not None or any(map(options.get, features)) or not (update_kv_cache and use_causal_mask):
            raise NotImplementedError("On CPU, vLLM runs plain causal attention with an unquantised cache only.")
        (tokens, heads, dim), kv_heads, (num_pages, page_size) = q.shape, k.shape[1], cache.shape[:2]
        pages, index, sequences = page_indices.reshape(len(kv_lens), -1), jnp.arange(tokens), distribution[-1]
        real = index < cu_q_lens[sequences]
        ended = (index[:, None] >= cu_q_lens[1:]) & (jnp.arange(len(kv_lens)) < sequences)
        owner = jnp.where(real, ended.sum(axis=1), 0)
        position = jnp.where(real, kv_lens[owner] - cu_q_lens[owner + 1] + index, 0)
        page = jnp.where(real, pages[owner, position // page_size], num_pages)
        cache = cache.at[page, position % page_size].set(merge_kv(k, v).astype(cache.dtype), mode="drop")
        first_writer = jnp.full(num_pages, len(kv_lens)).at[page].min(owner, mode="drop")
        last_writer = jnp.full(num_pages, -1).at[page].max(owner, mode="drop")

        def one_token(inputs: tuple[jax.Array, ...]) -> jax.Array:
            query, owner, position = inputs
            own_pages = pages[owner]
            racing = (first_writer[own_pages] < owner) | (last_writer[own_pages] > owner)
            stored = cache[own_pages].reshape(len(own_pages), page_size, -1, cache.shape[-1])
            stored = jnp.where(racing[:, None, None, None], jnp.nan, stored).reshape(-1, *stored.shape[2:])
            visible = jnp.arange(len(stored)) <= position
            stored = jnp.where(visible[:, None, None], stored, 0).astype(jnp.float32)
            if interleaved:
                keys, values = stored[:, 0 : 2 * kv_heads : 2, :dim], stored[:, 1 : 2 * kv_heads : 2, :dim]
            else:
                keys, values = stored[:, :kv_heads, :dim], stored[:, :kv_heads, dim:]
            scores = jnp.einsum("kgh,skh->kgs", query.reshape(kv_heads, -1, dim), keys) * sm_scale
            weights = jax.nn.softmax(jnp.where(visible, scores, softmax.HIDDEN))
            return jnp.einsum("kgs,skh->kgh", weights, values).reshape(heads, dim)

        output = jax.lax.map(one_token, (q, owner, position), batch_size=min(tokens, 16))
        return jnp.where(real[:, None, None], output, 0).astype(q.dtype), cache

    return attend
