"""The forward pass that the sampler and the update share, as a function of Tunix's parameter tree.

The caller supplies attention, so one definition serves packed rows and a KV cache. The layers run as one
scanned body, which keeps compile time independent of depth. Tunix's own modules cannot serve: they take
only a dense mask, and they drop their sharding constraints when the host's default device is a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.sharding import FSDP, TP, Axis, constrain

type Params = dict[str, jax.Array]
"""Tunix's parameters by dotted path, such as `layers.0.attn.q_proj.w`."""

type Attend[C] = Callable[[C, jax.Array, jax.Array, jax.Array, jax.Array], tuple[C, jax.Array]]
"""(carry, layer index, q, k, v) -> (carry, output), each `[rows, tokens, heads, head_dim]`; q is scaled."""

LORA_A, LORA_B = "_lora_a", "_lora_b"
"""What Qwix appends to a weight's path to name its adapter."""

_EMBEDDING = "embedder.input_embedding"
_LAYER_AXES: dict[str, tuple[Axis, ...]] = {
    "attn.q_proj.w": (FSDP, TP),
    "attn.k_proj.w": (FSDP, TP),
    "attn.v_proj.w": (FSDP, TP),
    "attn.o_proj.w": (TP, None, FSDP),
    "mlp.gate_proj.kernel": (FSDP, TP),
    "mlp.up_proj.kernel": (FSDP, TP),
    "mlp.down_proj.kernel": (TP, FSDP),
}


def flatten(state: Any) -> Params:
    """A model's or a state's arrays by dotted path."""
    flat = nnx.to_flat_state(nnx.as_pure(nnx.state(state) if isinstance(state, nnx.Module) else state))
    return {".".join(map(str, path)): value for path, value in flat}


def rope_angles(architecture: Architecture, positions: Int[Array, "rows tokens"]) -> tuple[Array, Array]:
    """The sine and cosine of RoPE's angle at each position, each `[rows, tokens, 1, dim / 2]`."""
    angles = positions[..., None, None].astype(jnp.float32) * architecture.rope_frequencies()
    return jnp.sin(angles), jnp.cos(angles)


def rotate(
    x: Float[Array, "rows tokens heads dim"], angles: tuple[Array, Array]
) -> Float[Array, "rows tokens heads dim"]:
    """Applies RoPE. Channel i is paired with channel i + dim / 2, as in Hugging Face's checkpoints."""
    sin, cos = angles
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def matmul(equation: str, a: Array, b: Array, out: Any = None) -> Array:
    """An einsum in which float32 means float32: by default a TPU rounds the inputs to bfloat16."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=out)


class Trunk(NamedTuple):
    """Everything before the vocabulary projection, with the layers stacked."""

    embedding: Float[Array, "vocab embed"]
    layers: Params
    final_norm: Float[Array, " embed"]


@dataclass(frozen=True)
class Decoder:
    """A model's computation on a mesh. It holds no weights, so it can be a static argument of a jitted function."""

    architecture: Architecture
    mesh: Mesh

    def trunk(self, params: Params, *, whole: bool = False) -> Trunk:
        """`whole` gives each data shard its own copy, so that a decode step gathers nothing."""
        dtype, depth = self.architecture.dtype, self.architecture.num_layers

        def place(x: Array, axes: tuple[Axis, ...]) -> Array:
            return constrain(x, self.mesh, *(None if whole and axis == FSDP else axis for axis in axes))

        def stack(name: str) -> Array:
            stacked = jnp.stack([params[f"layers.{i}.{name}"].astype(dtype) for i in range(depth)])
            return place(stacked, (None, *_LAYER_AXES.get(name, ())))

        names = [path.removeprefix("layers.0.") for path in params if path.startswith("layers.0.")]
        # The update looks rows up in the float32 table, so that a frequent token's gradient sums accurately.
        embedding = params[_EMBEDDING].astype(dtype) if whole else params[_EMBEDDING]
        layers = {name: stack(name) for name in names}
        return Trunk(place(embedding, (TP, FSDP)), layers, params["final_norm.w"].astype(dtype))

    def head(self, params: Params) -> Float[Array, "vocab embed"]:
        """The vocabulary projection, as it is stored."""
        return params[_EMBEDDING] if self.architecture.tied else params["lm_head.w"].T

    def hidden[C](
        self,
        trunk: Trunk,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        attend: Attend[C],
        carry: C,
    ) -> tuple[Float[Array, "rows tokens embed"], C]:
        """The final, normalised hidden states."""
        angles = rope_angles(self.architecture, positions)

        def layer(state: tuple[Array, C], inputs: tuple[Array, Params]) -> tuple[tuple[Array, C], None]:
            x, carry = state
            index, w = inputs
            q, k, v = self._qkv(w, self._norm(x, w["input_layernorm.w"]), angles)
            carry, mixed = attend(carry, index, q, k, v)
            x = self._rows(x + self._project(w, "attn.o_proj.w", mixed, inputs=2))
            h = self._norm(x, w["post_attention_layernorm.w"])
            gate, up = (self._project(w, f"mlp.{name}_proj.kernel", h) for name in ("gate", "up"))
            h = self._rows(jax.nn.silu(gate) * up, TP)
            return (self._rows(x + self._project(w, "mlp.down_proj.kernel", h)), carry), None

        body = jax.checkpoint(layer, prevent_cse=False) if self.architecture.remat else layer
        x = self._rows(trunk.embedding[tokens].astype(self.architecture.dtype))
        (x, carry), _ = jax.lax.scan(body, (x, carry), (jnp.arange(self.architecture.num_layers), trunk.layers))
        return self._norm(x, trunk.final_norm), carry

    def _qkv(self, w: Params, x: Array, angles: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        def project(name: str) -> Array:
            y = self._project(w, f"attn.{name}_proj.w", x)
            bias, norm_scale = w.get(f"attn.{name}_bias"), w.get(f"attn.{name}_norm.w")
            if bias is not None:
                y += bias.reshape(y.shape[-2:])
            if norm_scale is not None:
                y = self._norm(y, norm_scale)
            return self._rows(y, TP)

        scale = self.architecture.head_dim**-0.5
        scaled = (angles[0] * scale, angles[1] * scale)
        return rotate(project("q"), scaled), rotate(project("k"), angles), project("v")

    def _project(self, w: Params, name: str, x: Array, inputs: int = 1) -> Array:
        """Contracts the last `inputs` axes of x with the first of the weight."""
        weight = w[name]
        inner, outer = "ab"[:inputs], "yz"[: weight.ndim - inputs]
        y = matmul(f"rt{inner},{inner}{outer}->rt{outer}", x, weight)
        scale = self.architecture.lora_scale
        if scale and name + LORA_A in w:
            narrow = matmul(f"rt{inner},{inner}k->rtk", x, w[name + LORA_A]) * scale
            y += matmul(f"rtk,k{outer}->rt{outer}", narrow, w[name + LORA_B])
        return y

    def _norm(self, x: Array, scale: Array) -> Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.architecture.norm_eps)
        return (y * scale).astype(x.dtype)

    def _rows(self, x: Array, features: Axis = None) -> Array:
        return constrain(x, self.mesh, FSDP, None, features)
