"""The vocabulary projection of the update, one chunk of scored tokens at a time. Device code.

Every chip owns a slice of the vocabulary, so a chunk moves its small states and never the head.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from tpu_grpo.models.decoder import matmul
from tpu_grpo.models.sharding import FSDP, TP, constrain
from tpu_grpo.rollout.choice import FORBIDDEN, restrict

HEAD_AXES = (None, (FSDP, TP))
"""How the head's weight is split."""


@dataclass(frozen=True)
class Head:
    """The products with a weight of shape `[embed, padded]`, whose vocabulary is padded for the mesh to divide it.

    In that order no product needs its large side transposed, which on a CPU takes longer than the product.
    """

    mesh: Mesh
    vocab_size: int
    temperature: float

    def logits(
        self, states: Float[Array, "packs chunk embed"], weight: Float[Array, "embed padded"]
    ) -> Float[Array, "packs chunk padded"]:
        """Every pack's logits, for each chip's own slice of the vocabulary."""
        return self._by_vocabulary(matmul("rcd,dv->rcv", constrain(states, self.mesh), weight, jnp.float32))

    def read(
        self,
        logits: Float[Array, "packs chunk padded"],
        target: Int[Array, "packs chunk"],
        allowed: UInt32[Array, "packs chunk words"] | None,
    ) -> Float[Array, "packs chunk"]:
        """Each target's logprob, renormalised over the tokens that a grammar allows."""
        ids = jnp.arange(logits.shape[-1])
        logits /= self.temperature
        if len(ids) > self.vocab_size:
            logits = jnp.where(ids < self.vocab_size, logits, FORBIDDEN)
        if allowed is not None:
            logits = restrict(logits, allowed)
        logits = self._by_vocabulary(logits)
        logits -= jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
        chosen = jnp.where(ids == target[..., None], logits, 0).sum(axis=-1)
        return chosen - jnp.log(jnp.exp(logits).sum(axis=-1))

    def states_gradient(
        self, d_logits: Float[Array, "packs chunk padded"], weight: Float[Array, "embed padded"]
    ) -> Float[Array, "packs chunk embed"]:
        """The gradient at the states, in their dtype. The chips' shares of it are summed in float32."""
        d_states = matmul("rcv,dv->rcd", d_logits.astype(weight.dtype), weight, jnp.float32)
        return constrain(d_states, self.mesh, FSDP).astype(weight.dtype)

    def weight_gradient(
        self, d_logits: Float[Array, "packs chunk padded"], states: Float[Array, "packs chunk embed"]
    ) -> Float[Array, "embed padded"]:
        """The gradient at the weight, in float32."""
        d_weight = matmul("rcd,rcv->dv", constrain(states, self.mesh), d_logits.astype(states.dtype), jnp.float32)
        return constrain(d_weight, self.mesh, *HEAD_AXES)

    def _by_vocabulary(self, logits: Array) -> Array:
        return constrain(logits, self.mesh, None, *HEAD_AXES)
