"""One training step's update: advantages, weights, packing, the gap check, and the optimiser."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from tpu_grpo.config.schema import RL
from tpu_grpo.errors import RunError
from tpu_grpo.models import sharding
from tpu_grpo.models.decoder import Params, flatten
from tpu_grpo.records import Group, Trajectory
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.update.advantages import group_advantages
from tpu_grpo.update.losses import Objective
from tpu_grpo.update.packing import Rows, pack, with_grammar
from tpu_grpo.update.programs import Programs
from tpu_grpo.update.scoring import Scorer, Terms
from tpu_grpo.update.weights import episodes_to_compute, token_weights

GAP_LIMITS = {"float32": 2e-3, "bfloat16": 0.08}
"""Nats a token, on average. Rounding stays well below these; a wrong mask or RoPE base goes above."""


@dataclasses.dataclass
class Batch:
    """A step's packed micro-batches."""

    rows: list[Rows]  # on the host
    episodes: list[tuple[Trajectory, ...]]  # those that were packed
    terms: list[Terms]
    learns: bool
    metrics: dict[str, float]


def objective_of(rl: RL) -> Objective:
    """The loss that the `rl` section describes."""
    return Objective(**{field.name: getattr(rl, field.name) for field in dataclasses.fields(Objective)})


class Updater:
    """Turns a step's scored groups into optimiser steps on the model: `advantages`, then `pack`, then `update`."""

    def __init__(
        self,
        model: Any,
        optimizer: nnx.Optimizer,
        reference: Params | None,
        scorer: Scorer,
        rl: RL,
        *,
        row_tokens: int,
        max_completion_tokens: int,
        grammar: Grammar | None = None,
    ) -> None:
        self._grammar = grammar
        self._model, self._optimizer, self._reference = model, optimizer, reference
        self._rl, self._row_tokens, self._max_completion_tokens = rl, row_tokens, max_completion_tokens
        self._mesh, self._share = scorer.decoder.mesh, scorer.shares_prefixes
        self._gap_limit = rl.max_logprob_gap or GAP_LIMITS[scorer.decoder.architecture.dtype]
        self._frozen = flatten(nnx.state(model, nnx.All(nnx.Param, nnx.Not(optimizer.wrt))))
        # The optimiser's counters start on one device, and would recompile `apply` when they left it.
        params, opt_state = self.state
        replicated = NamedSharding(self._mesh, PartitionSpec())
        self.state = params, jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, replicated), opt_state)
        self._programs = Programs(scorer, objective_of(rl), optimizer.tx, *self.state)

    @property
    def state(self) -> tuple[Any, Any]:
        """The trainable weights and the optimiser's state. An update deletes these arrays."""
        return nnx.as_pure((nnx.state(self._model, self._optimizer.wrt), self._optimizer.opt_state))

    @state.setter
    def state(self, state: tuple[Any, Any]) -> None:
        nnx.update(self._model, state[0])
        variables = jax.tree.leaves(self._optimizer.opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        for variable, value in zip(variables, jax.tree.leaves(state[1]), strict=True):
            variable.set_value(value)

    def advantages(self, groups: Sequence[Group]) -> NDArray[np.float32]:
        """One for each episode, group after group."""
        default_scale = "none" if self._rl.loss == "dr_grpo" else "group"
        rewards = [episode.reward for group in groups for episode in group.episodes]
        return group_advantages(rewards, len(groups[0].episodes), self._rl.advantage_scale or default_scale)

    def pack(self, groups: Sequence[Group], advantages: NDArray[np.float32]) -> Batch:
        """The micro-batches of the episodes that can affect the gradient, with the loss's inputs for each token."""
        rl, size = self._rl, len(groups[0].episodes)
        episodes = [episode for group in groups for episode in group.episodes]
        weights = token_weights(episodes, rl.loss, self._max_completion_tokens, rl.mask_truncated)
        needed = (weights > 0) & ((advantages != 0) | (rl.kl_weight > 0))
        chosen = episodes_to_compute(needed, np.array([episode.num_sampled > 0 for episode in episodes]), size)
        trajectories = [episodes[i].trajectories for i in chosen]
        packed = pack(trajectories, self._row_tokens, self._mesh.shape["fsdp"], share=self._share)

        def spread(values: np.ndarray, rows: Rows) -> np.ndarray:
            return np.where(rows.episode >= 0, values[chosen][rows.episode], 0).astype(np.float32)

        terms = []
        for rows in packed:
            ref_logp = None
            if self._reference is not None:
                ref_logp = jax.device_get(self._programs.logprobs(self._reference, self._put(rows, trajectories)))
            terms.append(Terms(spread(weights, rows), spread(advantages, rows), rows.sampler_logp, ref_logp))
        metrics = {
            "samples/skipped": len(episodes) - len(chosen),
            "tokens/computed": sum(rows.tokens.size for rows in packed),
        }
        return Batch(packed, trajectories, terms, bool(needed.any()), dict(metrics))

    def update(self, batch: Batch, before_apply: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Takes `num_iterations` optimiser steps on the batch, and returns the step's metrics."""
        iterations = []
        for iteration in range(self._rl.num_iterations if batch.learns else 1):
            gradient, metrics = self.gradient(batch, first=iteration == 0)
            metrics["grad_norm"] = norm = float(self._programs.norm(gradient))
            # With nothing to learn from, even Adam's momentum must not move the weights.
            metrics["updated"] = float(batch.learns and math.isfinite(norm))
            iterations.append(metrics)
            if not metrics["updated"]:
                break
            before_apply()
            self.state = self._programs.apply(*self.state, gradient)
            del gradient
        jax.block_until_ready(self.state)
        return batch.metrics | {key: float(np.mean([m[key] for m in iterations])) for key in iterations[0]}

    def gradient(self, batch: Batch, first: bool) -> tuple[Any, dict[str, float]]:
        """The step's gradient. The `first` pass also checks the gap, and records the old policy's logprobs."""
        params, total = self.state[0], self._programs.zeros()
        outputs: list[dict[str, Any]] = []
        for rows, terms in zip(batch.rows, batch.terms, strict=True):
            rows, terms = self._put(rows, batch.episodes), sharding.put_rows(terms, self._mesh)
            total, output = self._programs.accumulate(total, params, self._frozen, rows, terms, np.bool_(first))
            # One micro-batch runs while the next is queued. A longer queue would delay a stop signal.
            jax.block_until_ready(outputs[-1:])
            outputs.append(output)
        outputs = jax.device_get(outputs)
        live = np.stack([rows.episode >= 0 for rows in batch.rows])
        values = {key: np.stack([output[key] for output in outputs])[live] for key in outputs[0]}
        logp, loss = values.pop("logp"), values.pop("loss")
        if first:
            batch.metrics |= self._check_gap(logp, np.stack([rows.sampler_logp for rows in batch.rows])[live])
            batch.terms = [t._replace(old_logp=o["logp"]) for t, o in zip(batch.terms, outputs, strict=True)]
        return total, {"loss": float(loss.sum(dtype=np.float64))} | {k: float(v.mean()) for k, v in values.items()}

    def _put(self, rows: Rows, episodes: Sequence[Sequence[Trajectory]]) -> Rows:
        if self._grammar:
            rows = with_grammar(rows, episodes, self._grammar)
        return sharding.put_rows(rows, self._mesh)

    def _check_gap(self, logp: np.ndarray, sampler_logp: np.ndarray) -> dict[str, float]:
        gap = np.abs(logp - sampler_logp)
        if not gap.mean() <= self._gap_limit:
            raise RunError(
                f"The sampler and the trainer disagree by {gap.mean():.3g} nats a token on average (largest "
                f"{gap.max():.3g}, over {gap.size} tokens); the limit is {self._gap_limit:g}. No update was "
                "applied. Likely causes: the sampler has stale or unmapped weights; it uses another "
                "temperature, top-k or top-p; the two read the model's config (RoPE, dtype) differently; or, "
                "if the gap is nan, the weights have diverged. To accept the gap, raise rl.max_logprob_gap."
            )
        return {
            "logprob_gap/mean": float(gap.mean()),
            "logprob_gap/max": float(gap.max()),
            "logprob_gap/tokens": gap.size,
        }
