"""The forward pass that the sampler and the update share, as a function of Tunix's parameter tree.

The caller supplies attention, so one definition serves packs and a KV cache. The layers run as one
scanned body, which keeps compile time independent of depth. Tunix's own modules cannot serve: they take
only a dense mask, and they drop their sharding constraints when the host's default device is a CPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tpu_grpo.models.architecture import Architecture
from tpu_grpo.models.attention.mask import ATTENTION_RESULT
from tpu_grpo.models.pieces import MLP_TOKENS, QKV_TOKENS, count_pieces
from tpu_grpo.models.sharding import FSDP, TP, Axis, constrain

type Params = dict[str, jax.Array]
"""Tunix's parameters by dotted path, such as `layers.0.attn.q_proj.w`."""

type Attend[C] = Callable[[C, jax.Array, jax.Array, jax.Array, jax.Array], tuple[C, jax.Array]]
"""(carry, layer index, q, k, v) -> (carry, output), each `[batch, tokens, heads, head_dim]`; q is scaled."""

LORA_A, LORA_B = "_lora_a", "_lora_b"
"""What Qwix appends to a weight's path to name its adapter."""

EMBEDDING, FINAL_NORM = "embedder.input_embedding", "final_norm.w"
"""The paths of the two weights that are in no layer, apart from the head."""

_PRODUCT = "product"
_KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names(_PRODUCT, ATTENTION_RESULT)
"""What a layer keeps without remat. Norms and activations are cheaper to compute again than to store and read."""
_LAYER_AXES: dict[str, tuple[Axis, ...]] = {
    "attn.q_proj.w": (FSDP, TP),
    "attn.k_proj.w": (FSDP, TP),
    "attn.v_proj.w": (FSDP, TP),
    "attn.o_proj.w": (TP, None, FSDP),
    "mlp.gate_proj.kernel": (FSDP, TP),
    "mlp.up_proj.kernel": (FSDP, TP),
    "mlp.down_proj.kernel": (TP, FSDP),
}


def flatten(state: nnx.Module | nnx.State) -> Params:
    """A model's or a state's arrays by dotted path."""
    flat = nnx.to_flat_state(nnx.as_pure(nnx.state(state) if isinstance(state, nnx.Module) else state))
    return {".".join(map(str, path)): value for path, value in flat}


def layer_axes(name: str) -> tuple[Axis, ...]:
    """How the decoder wants a layer's weight split. Norms, biases and adapters are small, and stay whole."""
    return _LAYER_AXES.get(name, ())


def stack_layers(params: Params) -> Params:
    """Each weight of the layers along a new first axis, by its path within a layer."""
    names = [path.removeprefix("layers.0.") for path in params if path.startswith("layers.0.")]
    depth = len({path.split(".")[1] for path in params if path.startswith("layers.")})
    return {name: jnp.stack([params[f"layers.{i}.{name}"] for i in range(depth)]) for name in names}


def rope_angles(architecture: Architecture, positions: Int[Array, "batch tokens"]) -> tuple[Array, Array]:
    """The sine and cosine of RoPE's angle at each position, each `[batch, tokens, 1, dim]`."""
    angles = positions[..., None, None].astype(jnp.float32) * np.tile(architecture.rope_frequencies(), 2)
    return jnp.sin(angles), jnp.cos(angles)


def rotate(
    x: Float[Array, "batch tokens heads dim"], angles: tuple[Array, Array]
) -> Float[Array, "batch tokens heads dim"]:
    """Applies RoPE. Channel i is paired with channel i + dim / 2, as in Hugging Face's checkpoints."""
    sin, cos = angles
    dim = x.shape[-1]
    # (a, b) becomes (-b, a) by an exact product. Splitting and joining the halves costs a TPU several passes.
    quarter_turn = np.eye(dim, k=dim // 2) - np.eye(dim, k=-dim // 2)
    turned = matmul("...a,ab->...b", x, jnp.asarray(quarter_turn, x.dtype))
    return (x * cos + turned * sin).astype(x.dtype)


def matmul(equation: str, a: Array, b: Array, out: DTypeLike | None = None) -> Array:
    """An einsum in which float32 means float32: by default a TPU rounds the inputs to bfloat16."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(inner: str, outer: str, x: Array, weight: Array) -> Array:
    """States times a weight, whose axes are named `inner` and then `outer`."""
    return matmul(f"rt{inner},{inner}{outer}->rt{outer}", x, weight)


def _product_forward(inner: str, outer: str, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(inner, outer, x, weight), (x, weight)


def _product_backward(inner: str, outer: str, saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, weight = saved
    # A CPU copies a product's left side to transpose it, so the narrower side goes there. JAX always puts d_y there.
    if x.size <= d_y.size:
        d_weight = matmul(f"rt{inner},rt{outer}->{inner}{outer}", x, d_y)
    else:
        d_weight = matmul(f"rt{outer},rt{inner}->{inner}{outer}", d_y, x)
    return matmul(f"rt{outer},{inner}{outer}->rt{inner}", d_y, weight), d_weight


_product.defvjp(_product_forward, _product_backward)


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

    def trunk(self, embedding: Array, layers: Params, final_norm: Array, *, whole: bool = False) -> Trunk:
        """Places the weights. `whole` gives each data shard its own copy, so that a decode step gathers nothing."""

        def place(x: Array, axes: tuple[Axis, ...]) -> Array:
            return constrain(x, self.mesh, *(None if whole and axis == FSDP else axis for axis in axes))

        layers = {name: place(x, (None, *layer_axes(name))) for name, x in layers.items()}
        return Trunk(place(embedding, (TP, FSDP)), layers, final_norm.astype(self.architecture.dtype))

    def head(self, params: Params) -> Float[Array, "vocab embed"]:
        """The vocabulary projection, as it is stored."""
        return params[EMBEDDING] if self.architecture.tied else params["lm_head.w"].T

    def hidden[C](
        self,
        trunk: Trunk,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        attend: Attend[C],
        carry: C,
    ) -> tuple[Float[Array, "batch tokens embed"], C]:
        """The final, normalised hidden states."""
        angles = rope_angles(self.architecture, positions)

        def layer(state: tuple[Array, C], inputs: tuple[Array, Params]) -> tuple[tuple[Array, C], None]:
            x, carry = state
            index, w = inputs
            q, k, v = self._in_pieces(functools.partial(self._qkv, w), QKV_TOKENS, x, angles)
            carry, mixed = attend(carry, index, q, k, v)
            return (self._in_pieces(functools.partial(self._after_attention, w), MLP_TOKENS, x, mixed), carry), None

        body = jax.checkpoint(layer, prevent_cse=False, policy=None if self.architecture.remat else _KEEP_PRODUCTS)
        x = self._by_shard(trunk.embedding[tokens].astype(self.architecture.dtype))
        (x, carry), _ = jax.lax.scan(body, (x, carry), (jnp.arange(self.architecture.num_layers), trunk.layers))
        return self._norm(x, trunk.final_norm), carry

    def _after_attention(self, w: Params, x: Array, mixed: Array) -> Array:
        """The rest of a layer, in which each token is on its own."""
        x = self._by_shard(x + self._project(w, "attn.o_proj.w", mixed, inputs=2))
        h = self._norm(x, w["post_attention_layernorm.w"])
        gate, up = (self._project(w, f"mlp.{name}_proj.kernel", h) for name in ("gate", "up"))
        h = self._by_shard(jax.nn.silu(gate) * up, TP)
        return self._by_shard(x + self._project(w, "mlp.down_proj.kernel", h))

    def _in_pieces[T](self, function: Callable[..., T], most_tokens: int, *inputs: Any) -> T:
        """Under remat, runs a function of single tokens on a long pack piece by piece, in the backward pass too."""
        batch, tokens, _ = inputs[0].shape
        pieces = count_pieces(tokens, most_tokens)
        if pieces == 1 or not self.architecture.remat:
            return function(*inputs)
        cut = jax.tree.map(lambda x: x.reshape(len(x), pieces, -1, *x.shape[2:]).swapaxes(0, 1), inputs)
        outputs = jax.lax.map(jax.checkpoint(lambda piece: function(*piece), prevent_cse=False), cut)
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, tokens, *x.shape[3:]), outputs)

    def _qkv(self, w: Params, x: Array, angles: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        x = self._norm(x, w["input_layernorm.w"])

        def project(name: str) -> Array:
            y = self._project(w, f"attn.{name}_proj.w", x)
            bias, norm_scale = w.get(f"attn.{name}_bias"), w.get(f"attn.{name}_norm.w")
            if bias is not None:
                y += bias.reshape(y.shape[-2:])
            if norm_scale is not None:
                y = self._norm(y, norm_scale)
            return self._by_shard(y, TP)

        scale = self.architecture.head_dim**-0.5
        scaled = (angles[0] * scale, angles[1] * scale)
        return rotate(project("q"), scaled), rotate(project("k"), angles), project("v")

    def _project(self, w: Params, name: str, x: Array, inputs: int = 1) -> Array:
        """Contracts the last `inputs` axes of x with the first of the weight."""
        weight = w[name]
        inner, outer = "ab"[:inputs], "yz"[: weight.ndim - inputs]
        y = _product(inner, outer, x, weight)
        scale = self.architecture.lora_scale
        if scale and name + LORA_A in w:
            narrow = checkpoint_name(matmul(f"rt{inner},{inner}k->rtk", x, w[name + LORA_A]) * scale, _PRODUCT)
            y += matmul(f"rtk,k{outer}->rt{outer}", narrow, w[name + LORA_B])
        return checkpoint_name(y, _PRODUCT)

    def _norm(self, x: Array, scale: Array) -> Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.architecture.norm_eps)
        return (y * scale).astype(x.dtype)

    def _by_shard(self, x: Array, features: Axis = None) -> Array:
        return constrain(x, self.mesh, FSDP, None, features)
