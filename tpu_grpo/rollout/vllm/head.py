"""Our sampling head for vLLM: from logits that stay on their shards to each lane's token and its logprob. Device code.

vllm-tpu's own gathers every lane's logits on every chip, and searches them for top-k and top-p even when both are off.
"""

import functools
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from tpu_grpo.rollout.choice import choose, token_key


class Draws[A](NamedTuple):
    """What decides each lane's next token, besides its logits."""

    key: A
    """Its request's: `[lanes, 2]` of uint32."""
    length: A
    """Of its reply so far."""
    temperature: A


def draw(
    logits: Float[Array, "lanes vocab"], draws: Draws[Array], sharding: NamedSharding
) -> tuple[Int[Array, " lanes"], Float[Array, " lanes"]]:
    """The tokens and their logprobs, on every chip. `sharding` is that of the logits."""
    lane_axes, vocabulary_axes = sharding.spec
    names = [vocabulary_axes] if isinstance(vocabulary_axes, str) else vocabulary_axes or ()
    choose_on_shards = functools.partial(choose, axes=tuple(name for name in names if sharding.mesh.shape[name] > 1))

    def one_lane(logits: Array, lane: Draws[Array]) -> tuple[Array, Array]:
        return choose_on_shards(token_key(lane.key, lane.length), logits, lane.temperature)

    mesh, by_lanes = sharding.mesh, P(lane_axes)
    on_shards = jax.shard_map(
        jax.vmap(one_lane), mesh=mesh, in_specs=(sharding.spec, by_lanes), out_specs=by_lanes, check_vma=False
    )
    return jax.lax.with_sharding_constraint(on_shards(logits, draws), NamedSharding(mesh, P()))
