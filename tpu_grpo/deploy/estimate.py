"""HBM a chip by arithmetic. No JAX."""

import dataclasses
import math

from tpu_grpo.config.schema import SAMPLER_COPY_LIMIT, Config
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.rollout.jax.shapes import Shapes
from tpu_grpo.rollout.stream import Demand
from tpu_grpo.system.hardware import Slice
from tpu_grpo.update.memory import (
    PackSettings,
    UpdateMemory,
    bytes_a_number,
    choose_pack_settings,
    count_weights,
    update_memory,
)


@dataclasses.dataclass(frozen=True)
class Memory(UpdateMemory):
    """Bytes a chip, with the sampler's beside the update's."""

    packs: PackSettings
    sampler_weights: int
    kv_cache: int  # what the sampler needs; vLLM's pool takes all that `pool_limit` leaves
    sync_copy: int
    hbm: int
    pool_limit: int | None
    split: bool

    @property
    def pool(self) -> int:
        """The KV cache as it is allocated."""
        if self.pool_limit is None:
            return self.kv_cache
        room = self.pool_limit - self.sampler_weights
        if not self.split:
            room -= self.resident
        return max(room, self.kv_cache)

    def peaks(self) -> dict[str, int]:
        """On shared chips the sampler frees its memory for the update. On split ones, the fuller side counts."""
        sampler, update = self.sampler_weights + self.pool, self.update_peak
        syncing = sampler if self.pool_limit is not None or self.split else 0
        if self.split:
            return {"sample": sampler, "update": update, "sync": max(syncing, self.resident + self.sync_copy)}
        return {"sample": self.resident + sampler, "update": update, "sync": self.resident + syncing + self.sync_copy}

    @property
    def pool_too_small(self) -> bool:
        """Whether vLLM's share of HBM leaves no room for the KV of one whole sequence."""
        return self.pool_limit is not None and self.peaks()["sample"] > self.pool_limit

    @property
    def fits(self) -> bool:
        """Whether every phase stays within the chip's HBM, and vLLM within its share."""
        return max(self.peaks().values()) <= self.hbm and not self.pool_too_small


def estimate(config: Config, a: Architecture, target: Slice) -> Memory:
    """What the run would hold on each chip of the slice, from the config and the model's shape alone."""
    chips, sampler_chips = config.device_split(target.chips)
    packs = choose_pack_settings(config, a, chips, target.chip)
    update = update_memory(config, a, packs, chips)
    whole_model = bytes_a_number(config) * count_weights(a)
    vllm, tp = config.rollout.engine == "vllm", config.sampler_tp
    copy = whole_model // tp
    if not vllm and copy > SAMPLER_COPY_LIMIT:
        copy = whole_model // sampler_chips
    if not vllm and config.rollout.chips:  # on its own chips JaxRollout also holds the weights as the actor stores them
        copy += update.weights * chips // sampler_chips
    return Memory(
        **dataclasses.asdict(update),
        packs=packs,
        sampler_weights=copy,
        kv_cache=_kv_tokens(config, sampler_chips // tp) * kv_bytes_a_token(config, a),
        sync_copy=whole_model // chips if vllm else 0,
        hbm=target.chip.hbm_bytes,
        pool_limit=int(config.rollout.hbm_fraction * target.chip.hbm_bytes) if vllm else None,
        split=bool(config.rollout.chips),
    )


def kv_bytes_a_token(config: Config, a: Architecture) -> int:
    """What one token's keys and values take on a chip of the sampler, with heads padded as they are there."""
    unpadded = a.head_dim == 64 and config.rollout.engine == "vllm"
    dim = a.head_dim if unpadded else math.ceil(a.head_dim / 128) * 128
    return 2 * a.num_layers * math.ceil(a.num_kv_heads / config.sampler_tp) * dim * bytes_a_number(config)


def _kv_tokens(config: Config, shards: int) -> int:
    rollout, group = config.rollout, config.rl.num_generations
    if rollout.engine == "vllm":  # it queues what does not fit, so one whole sequence is enough to run
        return rollout.total_tokens
    demand = Demand(config.most_draws, group, conversations=config.episode.played)
    shapes = Shapes.of(demand, shards, rollout.max_concurrent, rollout.max_prompt_tokens, rollout.max_completion_tokens)
    replies = shapes.lanes * shapes.reply_tokens
    if config.episode.lockstep or not config.episode.played:
        replies += replies // 2  # while the batch halves, the old cache and the new one are both alive
    return shapes.slots * shapes.prompt_tokens + replies
