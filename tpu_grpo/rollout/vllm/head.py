"""Our sampling head for vLLM: from logits that stay on their shards to each row's token and its logprob. Device code.

vllm-tpu's own gathers every row's logits on every chip, and searches them for top-k and top-p even when both are off.
"""

import functools
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt32

from tpu_grpo.rollout.choice import choose, token_key


class Draws(NamedTuple):
    """What decides each row's next token, besides its logits."""

    key: UInt32[Array, "rows 2"]
    """Its request's."""
    index: Int[Array, " rows"]
    """Of the token in its reply."""
    temperature: Float[Array, " rows"]


def draw(
    logits: Float[Array, "rows vocab"], draws: Draws, sharding: NamedSharding
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """The tokens and their logprobs, on every chip. `sharding` is that of the logits."""
    row_axes, vocabulary_axes = sharding.spec
    names = [vocabulary_axes] if isinstance(vocabulary_axes, str) else vocabulary_axes or ()
    choose_on_shards = functools.partial(choose, axes=tuple(name for name in names if sharding.mesh.shape[name] > 1))

    def one_row(logits: Array, row: Draws) -> tuple[Array, Array]:
        return choose_on_shards(token_key(row.key, row.index), logits, row.temperature)

    specs = {"in_specs": (sharding.spec, P(row_axes)), "out_specs": P(row_axes)}
    drawn = jax.shard_map(jax.vmap(one_row), mesh=sharding.mesh, check_vma=False, **specs)(logits, draws)
    return jax.lax.with_sharding_constraint(drawn, NamedSharding(sharding.mesh, P()))
