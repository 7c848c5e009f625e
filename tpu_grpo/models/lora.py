"""LoRA adapters, made by Qwix, and the one merge that both vLLM and export use."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from tpu_grpo.config.schema import Lora
from tpu_grpo.models import sharding
from tpu_grpo.models.architecture import LoadedModel
from tpu_grpo.models.decoder import LORA_A, LORA_B, Params


def add_adapters(
    model: LoadedModel, rank: int, alpha: float, seed: int, mesh: Mesh, targets: Sequence[str] = Lora().projections
) -> LoadedModel:
    """The model with float32 adapters on these projections of every layer. It shares the base's arrays.

    A model of shapes alone gets adapters of shapes alone.
    """
    provider = qwix.LoraProvider(module_path=f".*({'|'.join(targets)})", rank=rank, alpha=alpha)
    graph, base = nnx.split(model)

    def adapt(base: nnx.State) -> nnx.Module:
        ids, mask = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1, 1), bool)
        rngs = nnx.Rngs(seed % 2**32)
        return qwix.apply_lora_to_model(nnx.merge(graph, base), provider, ids, ids, None, mask, rngs=rngs)

    def initial(base: nnx.State) -> nnx.State:
        return jax.tree.map(lambda x: x.astype(jnp.float32), nnx.as_pure(nnx.state(adapt(base), nnx.LoRAParam)))

    def layout(path: tuple, x: jax.ShapeDtypeStruct) -> NamedSharding:
        return NamedSharding(mesh, sharding.fit(mesh, x.shape, adapter_axes(path[-1])))

    # Qwix finds the projections by running the model. Traced, that run computes nothing.
    adapted = nnx.eval_shape(adapt, base)
    shapes = nnx.as_pure(nnx.state(adapted, nnx.LoRAParam))
    if isinstance(jax.tree.leaves(base)[0], jax.ShapeDtypeStruct):
        adapters = nnx.map_state(lambda p, x: jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=layout(p, x)), shapes)
    else:
        adapters = jax.jit(initial, out_shardings=nnx.map_state(layout, shapes))(base)
    nnx.update(adapted, nnx.as_pure(base), adapters)
    adapted.architecture = dataclasses.replace(model.architecture, lora_scale=alpha / rank)
    return adapted


def is_adapter(path: str) -> bool:
    """Whether this dotted path names one of an adapter's two matrices, and not a weight of the base."""
    return path.endswith((LORA_A, LORA_B))


def adapter_axes(path: str) -> tuple[sharding.Axis, ...]:
    """How an adapter's matrix is stored: split along its wide side."""
    return (sharding.FSDP,) if path.endswith(LORA_A) else (None, sharding.FSDP)


def adapter_of(path: str, params: Params) -> tuple[jax.Array, ...]:
    """The two matrices of this weight's adapter, or none."""
    return (params[path + LORA_A], params[path + LORA_B]) if path + LORA_A in params else ()


def with_adapter(weight: jax.Array, adapter: Sequence[jax.Array], scale: float | None) -> jax.Array:
    """The weight with its adapter added in float32, if it has one."""
    if not adapter or scale is None:
        return weight
    a, b = adapter
    return weight + scale * jnp.tensordot(a, b, 1, precision=jax.lax.Precision.HIGHEST)


def merged(params: Params, scale: float | None) -> Iterator[tuple[str, jax.Array]]:
    """Each weight with its adapter added, one at a time so that the caller can cast as it goes."""
    for path, weight in params.items():
        adapter = adapter_of(path, params)
        if adapter:  # waiting keeps a single float32 tensor alive at a time
            yield path, jax.jit(with_adapter, out_shardings=weight.sharding)(weight, adapter, scale).block_until_ready()
        elif not is_adapter(path):
            yield path, weight
