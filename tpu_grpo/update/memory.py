"""What the update holds on each chip, by arithmetic, and the pack size and remat that therefore fit. No JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tpu_grpo.config.schema import PACK_MULTIPLE, Config
from tpu_grpo.models import pieces
from tpu_grpo.models.architecture import Architecture
from tpu_grpo.system.hardware import GIB, Chip

PACK_TOKENS = 2048
"""The usual pack size."""

_SHARDED_PACK_TOKENS = 4096  # each micro-batch gathers all the weights, so longer packs send less a token
_ACTIVATIONS_MARGIN = 1.15  # their arithmetic has been up to 13% below the compiler's figure
_SPARE_BYTES = GIB


class PackSettings(NamedTuple):
    """The two settings that trade the update's memory for its speed: `train.row_tokens` and `model.remat`."""

    tokens: int
    remat: bool


@dataclasses.dataclass(frozen=True)
class UpdateMemory:
    """Bytes a chip."""

    weights: int
    optimiser: int
    reference: int
    working_weights: int  # the cast copy that a mini-batch reads
    gradient: int
    activations: int

    @property
    def resident(self) -> int:
        """What the trainer holds through every phase."""
        return self.weights + self.optimiser + self.reference

    @property
    def update_peak(self) -> int:
        """The most that it holds during the update."""
        # The summed gradient is turned into its stored form once the micro-batches have freed their memory.
        return self.resident + self.gradient + max(self.working_weights + self.activations, self.gradient)


def update_memory(config: Config, a: Architecture, packs: PackSettings, chips: int) -> UpdateMemory:
    """For an actor on this many chips."""
    size, lora = bytes_a_number(config), config.model.lora
    table, total = a.vocab_size * a.embed_dim, count_weights(a)
    adapters = lora.rank * a.num_layers * _adapter_width(a, lora.projections) if lora else 0
    trained = adapters if lora else total
    frozen = total if lora else 0
    return UpdateMemory(
        weights=(4 * trained + size * frozen) // chips,
        optimiser=8 * trained // chips,
        reference=size * total // chips if config.rl.kl_weight and not lora else 0,
        working_weights=size * (a.num_layers * _layer_weights(a) + table + adapters) // chips,
        gradient=4 * (trained + table if a.tied and not lora else trained) // chips,  # a tied table has two sums
        activations=_activations(config, a, packs, chips),
    )


def bytes_a_number(config: Config) -> int:
    """In the dtype that the model computes in."""
    return 2 if config.model.dtype == "bfloat16" else 4


def count_weights(a: Architecture) -> int:
    """Of the model's matrices. Norms and biases are too small to matter."""
    vocabulary_tables = 1 if a.tied else 2
    return a.num_layers * _layer_weights(a) + vocabulary_tables * a.vocab_size * a.embed_dim


def _layer_weights(a: Architecture) -> int:
    return a.embed_dim * (2 * (a.num_heads + a.num_kv_heads) * a.head_dim + 3 * a.hidden_dim)


def _adapter_width(a: Architecture, projections: Sequence[str]) -> int:
    """The inputs and outputs of a layer's adapted projections. One side of each is as wide as the embedding."""
    queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
    in_attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
    return sum(a.embed_dim + in_attention.get(name, a.hidden_dim) for name in projections)


def _activations(config: Config, a: Architecture, packs: PackSettings, chips: int) -> int:
    """The temporaries of one micro-batch. docs/performance.md compares this with the compiler."""
    (tokens, remat), tp, size = packs, config.mesh.tp, bytes_a_number(config)
    heads, mlp = (a.num_heads + a.num_kv_heads) * a.head_dim // tp, a.hidden_dim // tp

    # What lasts through all the layers follows from the shapes.
    kept_a_token = a.embed_dim if remat else 2 * (a.embed_dim + heads + mlp)
    lasting = a.num_layers * tokens * kept_a_token * size
    if not config.model.lora:
        lasting += a.num_layers * _layer_weights(a) * size // chips  # the layers' gradient

    # What one layer or chunk holds also depends on the compiler's schedule. The counts of arrays were fitted to it.
    if remat:
        mlp_tokens = tokens // pieces.count_pieces(tokens, pieces.MLP_TOKENS)
        layer = 18 * tokens * a.embed_dim + 18 * mlp_tokens * mlp
        if tokens <= pieces.QKV_TOKENS:
            layer += 4 * tokens * heads
    else:
        layer = 18 * tokens * mlp
    gathered = _layer_weights(a) // tp
    mask = 4 * 512 * 4 * tokens  # four blocks for each 512 tokens, as 32-bit numbers
    chunk = pieces.chunk_size(tokens, pieces.CHUNK_TOKENS) * (a.vocab_size * 2 + chips * a.embed_dim * 6) // tp
    return lasting + (layer + gathered) * size + mask + chunk


def choose_pack_settings(config: Config, architecture: Architecture, chips: int, chip: Chip) -> PackSettings:
    """The fastest settings that fit an actor on these chips with room to spare, or else those that take the least."""
    shards = chips // config.mesh.tp
    usual = _pack_tokens(config, shards, PACK_TOKENS)
    if config.model.remat is True:
        return PackSettings(usual, remat=True)
    # The arithmetic is for our own decoder, so it cannot promise MaxText's the room for longer packs.
    longer = _pack_tokens(config, shards, _SHARDED_PACK_TOKENS) if shards > 1 and not config.model.maxtext else usual
    for packs in (PackSettings(longer, remat=False), PackSettings(usual, remat=False)):
        memory = update_memory(config, architecture, packs, chips)
        at_worst = dataclasses.replace(memory, activations=int(memory.activations * _ACTIVATIONS_MARGIN))
        if at_worst.update_peak + _SPARE_BYTES <= chip.hbm_bytes:
            return packs
    return PackSettings(usual, remat=config.model.remat is None)


def _pack_tokens(config: Config, shards: int, wanted: int) -> int:
    """The configured size, or else `wanted`, or less if a mini-batch is smaller. It always holds one episode."""
    rollout, configured = config.rollout, config.train.row_tokens
    if configured and configured >= rollout.total_tokens:
        return configured
    group = rollout.max_prompt_tokens + config.rl.num_generations * rollout.max_completion_tokens
    groups = math.ceil(config.train.prompts_per_step / config.train.minibatches)
    size = max(rollout.total_tokens, configured or min(wanted, groups * group / shards))
    multiple = pieces.SPLASH_BLOCK if size > PACK_TOKENS else PACK_MULTIPLE
    return math.ceil(size / multiple) * multiple
