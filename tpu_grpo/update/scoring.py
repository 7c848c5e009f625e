"""Logprobs and gradients of packed rows. Device code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from tpu_grpo.models.attention import tree_attention
from tpu_grpo.models.decoder import Decoder, Params, matmul
from tpu_grpo.models.sharding import FSDP, TP, ceil_div, constrain, platform
from tpu_grpo.rollout.choice import restrict
from tpu_grpo.update.losses import Objective
from tpu_grpo.update.packing import Rows


class Terms[A](NamedTuple):
    """The loss's inputs for each scored token of a `Rows`, whose array type `A` they share."""

    weight: Float[A, "rows tokens"]
    advantage: Float[A, "rows tokens"]
    old_logp: Float[A, "rows tokens"]  # not read in a step's first pass
    ref_logp: Float[A, "rows tokens"] | None  # None without a reference


@dataclass(frozen=True)
class Scorer:
    """Runs the model over packed rows, without ever holding the logits of a whole row."""

    decoder: Decoder
    temperature: float
    chunk: int
    """Scored tokens of each row that are projected to the vocabulary at once. It divides the row."""

    shares_prefixes: ClassVar[bool] = True
    """Whether the model honours the prefix-tree mask. If not, rows are packed plainly."""

    def precision(self) -> Any:
        """Splash attention takes the ambient precision, and does not compile in bfloat16 at the highest."""
        return jax.default_matmul_precision("highest" if self.decoder.architecture.dtype == "float32" else "default")

    def logprobs(self, params: Params, rows: Rows[Array]) -> Float[Array, "rows tokens"]:
        """Each scored token's logprob at this temperature, and 0 past the end of a row's list."""
        with self.precision():
            states, head = self._features(params, rows)
        return self._all_logprobs(states, self._cast(head), rows)

    def gradient(
        self,
        trainable: Params,
        frozen: Params,
        rows: Rows[Array],
        terms: Terms[Array],
        first: Array,
        objective: Objective,
    ) -> tuple[Params, dict[str, Array]]:
        """The gradient of the weighted loss, and each scored token's `logp`, `loss` and statistics.

        In a step's `first` pass the old policy is this one, so it needs no pass of its own. Each chunk
        of logits is differentiated as soon as it is made: none is kept, and none is made twice.
        """
        (states, stored_head), pull_back = jax.vjp(lambda p: self._features(p | frozen, rows), trainable)
        head = self._cast(stored_head)
        sequence_log_ratio = jnp.zeros(rows.target.shape)
        if objective.loss == "gspo":
            sequence_log_ratio = jax.lax.cond(
                first,
                lambda: sequence_log_ratio,
                lambda: _episode_means(self._all_logprobs(states, head, rows) - terms.old_logp, rows.episode),
            )

        def chunk_loss(logits: Array, cut: Callable) -> tuple[Array, dict[str, Array]]:
            part, live = cut(terms), cut(rows.episode) >= 0
            logp, entropy = self._read(logits, *cut((rows.target, rows.allowed)))
            logp = jnp.where(live, logp, 0)
            old_logp = jnp.where(first, jax.lax.stop_gradient(logp), part.old_logp)
            loss, statistics = objective.token_losses(
                logp, old_logp, cut(rows.sampler_logp), part.ref_logp, part.advantage, cut(sequence_log_ratio)
            )
            loss = jnp.where(part.weight > 0, loss * part.weight, 0)
            return loss.sum(), {"logp": logp, "loss": loss, "entropy": entropy, **statistics}

        # A CPU copies a product's left side to transpose it, which for logits takes longer than the product.
        # So there the head's gradient is summed as its transpose, which puts the small states on the left.
        flip = platform(self.decoder.mesh) == "cpu"

        def visit(i: Array, sums: tuple) -> tuple:
            d_states, d_head, outputs = sums
            cut = self._cutter(i)
            logits, to_inputs = jax.vjp(self._logits, cut(states), head)
            d_logits, part = jax.grad(chunk_loss, has_aux=True)(logits, cut)
            ds, dh = to_inputs(d_logits)
            if flip:
                dh = matmul("rcd,rcv->dv", cut(states), d_logits)
            d_states = self._paste(d_states, ds, i)
            d_head = self._by_vocabulary(d_head + dh, flip)
            return d_states, d_head, self._paste(outputs, part, i)

        cut = self._cutter(0)
        names = jax.eval_shape(lambda: chunk_loss(self._logits(cut(states), head), cut)[1])
        outputs = {name: jnp.zeros(rows.target.shape) for name in names}
        d_states = jnp.zeros_like(states)
        d_head = self._by_vocabulary(jnp.zeros((head.T if flip else head).shape), flip)
        d_states, d_head, outputs = jax.lax.fori_loop(0, self._chunks(rows), visit, (d_states, d_head, outputs))
        if flip:
            d_head = d_head.T
        (gradient,) = pull_back((d_states, d_head.astype(stored_head.dtype)))
        return gradient, outputs

    def _features(self, params: Params, rows: Rows[Array]) -> tuple[Array, Array]:
        """The hidden state behind each scored token, and the vocabulary projection."""
        hidden, head = self._hidden(params, rows)
        states = jax.vmap(lambda row, source: row[source])(hidden, rows.source)
        return constrain(states, self.decoder.mesh, FSDP), head

    def _hidden(self, params: Params, rows: Rows[Array]) -> tuple[Array, Array]:
        def attend(carry: None, _: Array, q: Array, k: Array, v: Array) -> tuple[None, Array]:
            return carry, tree_attention(q, k, v, rows.end, self.decoder.mesh)

        hidden, _ = self.decoder.hidden(self.decoder.trunk(params), rows.tokens, rows.positions, attend, None)
        return hidden, self.decoder.head(params)

    def _all_logprobs(self, states: Array, head: Array, rows: Rows[Array]) -> Array:
        def visit(i: Array, logp: Array) -> Array:
            cut = self._cutter(i)
            logits = self._logits(cut(states), head)
            part, _ = self._read(logits, *cut((rows.target, rows.allowed)))
            return self._paste(logp, part, i)

        logp = jax.lax.fori_loop(0, self._chunks(rows), visit, jnp.zeros(rows.target.shape))
        return jnp.where(rows.episode >= 0, logp, 0)

    def _logits(
        self, states: Float[Array, "rows chunk embed"], head: Float[Array, "vocab embed"]
    ) -> Float[Array, "rows chunk vocab"]:
        return matmul("rcd,vd->rcv", constrain(states, self.decoder.mesh), head, jnp.float32)

    def _read(
        self,
        logits: Float[Array, "rows chunk vocab"],
        target: Int[Array, "rows chunk"],
        allowed: UInt32[Array, "rows chunk words"] | None,
    ) -> tuple[Float[Array, "rows chunk"], Float[Array, "rows chunk"]]:
        """Each target's logprob and the entropy there, renormalised over the tokens that a grammar allows."""
        logits /= self.temperature
        if allowed is not None:
            logits = restrict(logits, allowed)
        logits = constrain(logits, self.decoder.mesh, None, None, (FSDP, TP))
        logits -= jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
        odds = jnp.exp(logits)
        mass = odds.sum(axis=-1)
        chosen = jnp.where(jnp.arange(logits.shape[-1]) == target[..., None], logits, 0).sum(axis=-1)
        return chosen - jnp.log(mass), jnp.log(mass) - (odds * logits).sum(axis=-1) / mass

    def _by_vocabulary(self, head: Array, flipped: bool = False) -> Array:
        """Every chip owns a slice of the vocabulary, so a chunk moves its small states and never the head."""
        if flipped:
            return constrain(head, self.decoder.mesh, None, (FSDP, TP))
        return constrain(head, self.decoder.mesh, (FSDP, TP))

    def _cast(self, head: Array) -> Array:
        return self._by_vocabulary(head.astype(self.decoder.architecture.dtype))

    def _chunks(self, rows: Rows[Array]) -> Array:
        """How many chunks hold a scored token. The rest of the list is never projected."""
        longest_list = (rows.episode >= 0).sum(axis=1).max()
        return ceil_div(longest_list, self.chunk)

    def _cutter(self, i: Array | int) -> Callable:
        return lambda tree: jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, i * self.chunk, self.chunk, axis=1), tree
        )

    def _paste[T](self, whole: T, part: T, i: Array) -> T:
        def paste(x: Array, y: Array) -> Array:
            x = jax.lax.dynamic_update_slice_in_dim(x, y, i * self.chunk, axis=1)
            return constrain(x, self.decoder.mesh, FSDP)

        return jax.tree.map(paste, whole, part)


@jax.vmap
def _episode_means(values: Array, episode: Array) -> Array:
    """Replaces each value with its episode's mean. An episode's tokens are adjacent in its row."""
    segment = jnp.cumsum(jnp.diff(episode, prepend=episode[:1]) != 0)
    total, count = (jax.ops.segment_sum(x, segment, len(values)) for x in (values, jnp.ones_like(values)))
    return total[segment] / count[segment]
