"""The sizes of the JAX sampler's arrays, which `plan` needs too. No JAX."""

import math
from dataclasses import dataclass

from tpu_grpo.rollout.stream import Demand

_SLOTS_A_GROUP_OF_LANES = 3
"""A group keeps its slot until its longest sample ends, while new groups take the lanes that the others left."""


@dataclass(frozen=True)
class Shapes:
    """The arrays' sizes on one data shard, which follow from a stream's demand and never from its samples.

    A lane decodes one sample, and a slot holds one prompt for up to `seats` lanes.
    """

    shards: int
    lanes: int
    slots: int
    seats: int
    prompt_tokens: int
    reply_tokens: int
    conversations: bool
    """Whether a slot is kept for its conversation's next turn."""

    @staticmethod
    def of(demand: Demand, shards: int, max_lanes: int, prompt_limit: int, reply_limit: int) -> "Shapes":
        """Widths are the configured limits unless the demand needs more, so that one shape serves every step."""
        seats = min(demand.group_size, max_lanes)
        prompts = math.ceil(demand.groups * math.ceil(demand.group_size / seats) / shards)
        lanes = min(prompts * seats, max_lanes)
        if demand.conversations:  # after the first turn, each lane's prompt is its own conversation
            slots, prompt_limit = lanes, prompt_limit + reply_limit
        else:
            slots = min(prompts, lanes, math.ceil(_SLOTS_A_GROUP_OF_LANES * lanes / seats))
        widths = _width(prompt_limit, demand.prompt_tokens), _width(reply_limit, demand.max_tokens)
        return Shapes(shards, lanes, slots, seats, *widths, demand.conversations)


def _width(configured: int, needed: int) -> int:
    width = configured if needed <= configured else 1 << (needed - 1).bit_length()
    return width if width <= 128 else math.ceil(width / 128) * 128
