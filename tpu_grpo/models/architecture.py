"""What a model's config.json says about its shape, and whether we can compute it exactly. No JAX."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
"""Each supported `model_type` of config.json, with the one class that its `architectures` may name."""


@dataclass(frozen=True)
class Llama3Scaling:
    """How Llama 3 stretches RoPE to a longer context. The fields are named as in config.json."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    """A decoder's shape, and how to compute it. Hashable, so that jitted functions can close over it."""

    family: str
    num_layers: int
    vocab_size: int
    embed_dim: int
    hidden_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    tied: bool
    rope_scaling: Llama3Scaling | None = None
    context: int | None = None
    stop_ids: tuple[int, ...] = ()
    dtype: str = "float32"
    remat: bool = False
    lora_scale: float | None = None  # alpha / rank

    def splits_over(self, chips: int) -> bool:
        """Whether vLLM can give each of the chips whole heads. It repeats KV heads that are too few."""
        kv_heads_fit = self.num_kv_heads % chips == 0 or chips % self.num_kv_heads == 0
        return self.num_heads % chips == 0 and kv_heads_fit

    def rope_frequencies(self) -> NDArray[np.float32]:
        """Radians a position, for each pair of a head's channels."""
        frequencies = self.rope_theta ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        scaling = self.rope_scaling
        if scaling is not None:
            # Llama 3 slows the channels that turn few times in the original context, and blends the middle.
            turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
            bounds = [scaling.low_freq_factor, scaling.high_freq_factor]
            frequencies = frequencies * np.interp(turns, bounds, [1 / scaling.factor, 1])
        return frequencies.astype(np.float32)


class LoadedModel(Protocol):
    """An NNX module of Tunix's or MaxText's that holds the weights, and to which we have added its architecture."""

    architecture: Architecture


def read_architecture(folder: Path) -> Architecture:
    """Reads config.json and generation_config.json, refusing what our decoder would get wrong."""
    raw = read_json(folder / "config.json")
    _check_family(raw, folder)

    # Transformers supplies each family's defaults, and one spelling of the RoPE keys.
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder)
    except Exception as error:  # Transformers' validators raise types of their own
        raise InputError(
            f"The model's {folder / 'config.json'} is not valid: {' '.join(str(error).split())[:300]}"
        ) from error
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    llama3 = rope_type == "llama3" and config.model_type == "llama"
    unsupported = {
        f"RoPE scaling of type {rope_type!r}": rope_type != "default" and not llama3,
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        f"the activation {config.hidden_act!r}": config.hidden_act != "silu",
        "attention_bias": raw.get("attention_bias") and config.model_type != "qwen2",
        "mlp_bias": raw.get("mlp_bias"),
        "sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        "quantised weights (quantization_config)": raw.get("quantization_config"),
    }
    for feature, used in unsupported.items():
        if used:
            raise InputError(f"The model in {folder} uses {feature}, which is not supported.")

    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    stop_ids = {*as_list(raw.get("eos_token_id")), *as_list(generation.get("eos_token_id"))}
    if not all(isinstance(each, int) for each in stop_ids):
        raise InputError(f"The model in {folder} has an eos_token_id that is no whole number. Correct it.")
    scaling_keys = Llama3Scaling.__dataclass_fields__
    return Architecture(
        family=config.model_type,
        num_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        embed_dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        tied=config.tie_word_embeddings,
        rope_scaling=Llama3Scaling(**{key: rope[key] for key in scaling_keys}) if llama3 else None,
        context=config.max_position_embeddings,
        stop_ids=tuple(sorted(stop_ids)),
    )


def _check_family(raw: Fields, folder: Path) -> None:
    family = raw.get("model_type")
    names = raw.get("architectures")
    name = names[0] if names else FAMILIES.get(str(family), family)
    supported = ", ".join(FAMILIES.values())
    if "vision_config" in raw:
        raise InputError(f"{name} takes image input, which is not supported. Use one of: {supported}.")
    if family not in FAMILIES or FAMILIES[family] != name:
        raise InputError(
            f"The architecture {name} (model_type {family!r}) in {folder} is not supported. Use one of: {supported}."
        )


def read_json(path: Path) -> Fields:
    """The object in one of a model's JSON files. Anything else there is an InputError."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the model's {path}: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"The model's {path} must hold a JSON object.")
    return value


def as_list(ids: int | list[int] | None) -> list[int]:
    """Token ids as a list, from a setting such as `eos_token_id` that may hold one, several or none."""
    if isinstance(ids, int):
        return [ids]
    return ids or []
