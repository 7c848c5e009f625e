"""The jitted functions of an optimiser step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tpu_grpo.models.decoder import Params, flatten
from tpu_grpo.update.logprobs import logprob_function
from tpu_grpo.update.losses import Objective
from tpu_grpo.update.packing import Rows
from tpu_grpo.update.scoring import Scorer, Terms


class Programs:
    """`params` and `opt_state` give shapes and shardings, which every output keeps: nothing compiles twice."""

    def __init__(
        self,
        scorer: Scorer,
        objective: Objective,
        tx: optax.GradientTransformation,
        params: Any,
        opt_state: Any,
    ) -> None:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        layout, opt_layout = jax.tree.map(lambda x: x.sharding, (params, opt_state))
        replicated = NamedSharding(scorer.decoder.mesh, PartitionSpec())

        @functools.partial(jax.jit, out_shardings=layout)
        def zeros() -> Any:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        @functools.partial(jax.jit, donate_argnums=0, out_shardings=(layout, replicated))
        def accumulate(
            total: Any, params: Any, frozen: Params, rows: Rows[jax.Array], terms: Terms[jax.Array], first: Any
        ) -> Any:
            with scorer.precision():
                gradient, outputs = scorer.gradient(flatten(params), frozen, rows, terms, first, objective)
            return nnx.map_state(lambda path, x: x + gradient[".".join(map(str, path))], total), outputs

        @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(layout, opt_layout))
        def apply(params: Any, opt_state: Any, gradient: Any) -> Any:
            updates, opt_state = tx.update(gradient, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        self.zeros, self.accumulate, self.apply = zeros, accumulate, apply
        self.norm = jax.jit(optax.tree.norm, out_shardings=replicated)
        self.logprobs = logprob_function(scorer)
