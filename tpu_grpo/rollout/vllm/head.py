"""Our sampling head for vLLM: from logits that stay on their shards to each row's token and its logprob. Device code.

vllm-tpu's own gathers every row's logits on every chip, and searches them for top-k and top-p even when both are off.
"""

import functools
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from tpu_grpo.rollout.choice import choose, token_key


class Draws[A](NamedTuple):
    """What decides each row's next token, besides its logits."""

    key: A
    """Its request's: `[rows, 2]` of uint32."""
    length: A
    """Of its reply so far."""
    temperature: A


def draw(
    logits: Float[Array, "rows vocab"], draws: Draws[Array], sharding: NamedSharding
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """The tokens and their logprobs, on every chip. `sharding` is that of the logits."""
    row_axes, vocabulary_axes = sharding.spec
    names = [vocabulary_axes] if isinstance(vocabulary_axes, str) else vocabulary_axes or ()
    choose_on_shards = functools.partial(choose, axes=tuple(name for name in names if sharding.mesh.shape[name] > 1))

    def one_row(logits: Array, row: Draws[Array]) -> tuple[Array, Array]:
        return choose_on_shards(token_key(row.key, row.length), logits, row.temperature)

    mesh, by_rows = sharding.mesh, P(row_axes)
    on_shards = jax.shard_map(
        jax.vmap(one_row), mesh=mesh, in_specs=(sharding.spec, by_rows), out_specs=by_rows, check_vma=False
    )
    return jax.lax.with_sharding_constraint(on_shards(logits, draws), NamedSharding(mesh, P()))
