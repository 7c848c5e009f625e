"""Logprobs and gradients of packs. Device code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from tpu_grpo.config.schema import RL
from tpu_grpo.models.attention.tree import tree_attention
from tpu_grpo.models.decoder import EMBEDDING, FINAL_NORM, Decoder, Params, matmul, stack_layers
from tpu_grpo.models.pieces import chunk_size
from tpu_grpo.models.sharding import FSDP, TP, ceil_div, constrain, pad_to_multiple, platform
from tpu_grpo.rollout.choice import FORBIDDEN, restrict
from tpu_grpo.update.losses import LOSSES, token_losses
from tpu_grpo.update.pack_choice import pack_sizes
from tpu_grpo.update.packing import Packs

HEAD = "head"
"""The name of the vocabulary projection among the working weights."""

_WHOLE_PRODUCTS = {"xla_jf_spmd_threshold_for_windowed_einsum_mib": 2**20}
"""Gathers each weight whole. By default a product becomes a loop over the chips, with a bfloat16 sum in each turn."""

HEAD_AXES = (None, (FSDP, TP))
"""How the head's weight is split."""


@dataclass(frozen=True)
class Head:
    """The projection to the vocabulary. Every chip owns a slice, so a chunk moves its states and never the head.

    Its weight is `[embed, padded]`, with the vocabulary padded for the mesh to divide it. In that order no product
    needs its large side transposed, which on a CPU takes longer than the product.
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


class Terms[A](NamedTuple):
    """The loss's inputs for each scored token of a `Packs`, whose array type `A` they share."""

    weight: Float[A, "packs tokens"]
    advantage: Float[A, "packs tokens"]
    old_logp: Float[A, "packs tokens"]  # not read in a step's first pass
    ref_logp: Float[A, "packs tokens"] | None  # None without a reference


@dataclass(frozen=True)
class Scorer:
    """Runs the model over packs, without ever holding the logits of a whole pack.

    It reads working weights, which are those `as_stored` and those `rearranged`. See programs.py.
    """

    decoder: Decoder
    temperature: float
    chunk: int
    """The most scored tokens of each pack that are projected to the vocabulary at once."""

    shares_prefixes: ClassVar[bool] = True
    """Whether the model honours the prefix-tree mask. If not, no tokens are shared."""

    def pack_sizes(self, pack_tokens: int) -> list[int]:
        """The sizes that this model's packs may have, largest first."""
        return pack_sizes(pack_tokens)

    def _precision(self) -> AbstractContextManager[None]:
        """Splash attention takes the ambient precision, and does not compile in bfloat16 at the highest."""
        return jax.default_matmul_precision("highest" if self.decoder.architecture.dtype == "float32" else "default")

    def jit(self, function: Callable, **options: Any) -> jax.stages.Wrapped:
        """`jax.jit` for a function that runs the model, with the settings that its platform's compiler needs."""
        on_tpu = platform(self.decoder.mesh) == "tpu"
        return jax.jit(function, compiler_options=_WHOLE_PRODUCTS if on_tpu else None, **options)

    def as_stored(self, params: Params) -> Params:
        """Those of the weights that the model reads as they are."""
        # Tokens are looked up in the float32 embedding, so that a frequent token's gradient sums accurately.
        return {path: x for path, x in params.items() if path in (EMBEDDING, FINAL_NORM)}

    def rearranged(self, params: Params) -> Params:
        """The stacked layers and the head, as far as `params` has them: a LoRA run trains no head."""
        if EMBEDDING not in params:
            return stack_layers(params)
        return stack_layers(params) | self._working_head(self.decoder.head(params))

    def logprobs(self, weights: Params, packs: Packs[Array]) -> Float[Array, "packs tokens"]:
        """Each scored token's logprob at this temperature, and 0 past the end of a pack's list."""
        with self._precision():
            return self._all_logprobs(self._states(weights, packs), weights[HEAD], packs)

    def add_gradient(
        self, total: Params, weights: Params, packs: Packs[Array], terms: Terms[Array], first: Array, rl: RL
    ) -> tuple[Params, dict[str, Array]]:
        """`total` plus the weighted loss's gradient, and each scored token's `logp`, `loss` and statistics.

        `total` names the weights that train. In a step's `first` pass the old policy is this one, so it needs no
        pass of its own. Each chunk of logits is differentiated as soon as it is made: none is kept or made twice.
        """
        with self._precision():
            trained = {name: weights[name] for name in total if name != HEAD}
            states, pull_back = jax.vjp(lambda trained: self._states(weights | trained, packs), trained)
            head, chunks = self._head, _Chunks(self, packs)
            sequence_log_ratio = jnp.zeros(packs.target.shape)
            if LOSSES[rl.loss].by_episode:
                sequence_log_ratio = jax.lax.cond(
                    first,
                    lambda: sequence_log_ratio,
                    lambda: _episode_means(
                        self._all_logprobs(states, weights[HEAD], packs) - terms.old_logp, packs.episode
                    ),
                )

            def chunk_loss(logits: Array, cut: Callable) -> tuple[Array, dict[str, Array]]:
                part, live = cut(terms), cut(packs.episode) >= 0
                logp = jnp.where(live, head.read(logits, *cut((packs.target, packs.allowed))), 0)
                old_logp = jnp.where(first, jax.lax.stop_gradient(logp), part.old_logp)
                loss, statistics = token_losses(
                    rl, logp, old_logp, cut(packs.sampler_logp), part.ref_logp, part.advantage, cut(sequence_log_ratio)
                )
                loss = jnp.where(part.weight > 0, loss * part.weight, 0)
                return loss.sum(), {"logp": logp, "loss": loss, **statistics}

            def visit(i: Array, sums: tuple) -> tuple:
                d_states, d_head, outputs = sums
                cut = chunks.cutter(i)
                d_logits, part = jax.grad(chunk_loss, has_aux=True)(head.logits(cut(states), weights[HEAD]), cut)
                d_states = chunks.paste(d_states, head.states_gradient(d_logits, weights[HEAD]), i)
                if d_head is not None:
                    d_head += head.weight_gradient(d_logits, cut(states))
                return d_states, d_head, chunks.paste(outputs, part, i)

            cut = chunks.cutter(0)
            names = jax.eval_shape(lambda: chunk_loss(head.logits(cut(states), weights[HEAD]), cut)[1])
            sums = jnp.zeros_like(states), total.get(HEAD), {name: jnp.zeros(packs.target.shape) for name in names}
            d_states, d_head, outputs = jax.lax.fori_loop(0, chunks.count, visit, sums)
            (gradient,) = pull_back(d_states)
            return {name: d_head if name == HEAD else x + gradient[name] for name, x in total.items()}, outputs

    @property
    def _head(self) -> Head:
        return Head(self.decoder.mesh, self.decoder.architecture.vocab_size, self.temperature)

    def _working_head(self, head: Float[Array, "vocab embed"]) -> Params:
        return {HEAD: pad_to_multiple(head, self.decoder.mesh.size).T}

    def _states(self, weights: Params, packs: Packs[Array]) -> Float[Array, "packs tokens embed"]:
        """The hidden state behind each scored token."""
        states = jax.vmap(lambda pack, source: pack[source])(self._hidden(weights, packs), packs.source)
        return constrain(states.astype(weights[HEAD].dtype), self.decoder.mesh, FSDP)

    def _hidden(self, weights: Params, packs: Packs[Array]) -> Float[Array, "packs tokens embed"]:
        attention = tree_attention(packs.end, packs.positions, self.decoder.mesh)

        def attend(carry: None, _: Array, q: Array, k: Array, v: Array) -> tuple[None, Array]:
            return carry, attention(q, k, v)

        layers = {name: x for name, x in weights.items() if name not in (EMBEDDING, FINAL_NORM, HEAD)}
        trunk = self.decoder.trunk(weights[EMBEDDING], layers, weights[FINAL_NORM])
        return self.decoder.hidden(trunk, packs.tokens, packs.positions, attend, None)[0]

    def _all_logprobs(self, states: Array, head_weight: Array, packs: Packs[Array]) -> Array:
        chunks = _Chunks(self, packs)

        def visit(i: Array, logp: Array) -> Array:
            cut = chunks.cutter(i)
            part = self._head.read(self._head.logits(cut(states), head_weight), *cut((packs.target, packs.allowed)))
            return chunks.paste(logp, part, i)

        logp = jax.lax.fori_loop(0, chunks.count, visit, jnp.zeros(packs.target.shape))
        return jnp.where(packs.episode >= 0, logp, 0)


class _Chunks:
    """The packs' lists of scored tokens, in equal chunks. Those past the longest list are never projected."""

    def __init__(self, scorer: Scorer, packs: Packs[Array]) -> None:
        self._mesh = scorer.decoder.mesh
        self._size = chunk_size(packs.target.shape[1], scorer.chunk)
        self.count = ceil_div((packs.episode >= 0).sum(axis=1).max(), self._size)

    def cutter(self, i: Array | int) -> Callable:
        def cut(x: Array) -> Array:
            # Left to itself, the compiler gathers the whole packs for each chunk, and cuts them afterwards.
            return constrain(jax.lax.dynamic_slice_in_dim(x, i * self._size, self._size, axis=1), self._mesh, FSDP)

        return lambda tree: jax.tree.map(cut, tree)

    def paste[T](self, whole: T, part: T, i: Array) -> T:
        def paste(x: Array, y: Array) -> Array:
            return constrain(jax.lax.dynamic_update_slice_in_dim(x, y, i * self._size, axis=1), self._mesh, FSDP)

        return jax.tree.map(paste, whole, part)


@jax.vmap
def _episode_means(values: Array, episode: Array) -> Array:
    """Replaces each value with its episode's mean. An episode's tokens are adjacent in its pack."""
    segment = jnp.cumsum(jnp.diff(episode, prepend=episode[:1]) != 0)
    total, count = (jax.ops.segment_sum(x, segment, len(values)) for x in (values, jnp.ones_like(values)))
    return total[segment] / count[segment]
