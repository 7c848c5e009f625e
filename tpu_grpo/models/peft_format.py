"""LoRA adapters as PEFT stores them, which is also how vLLM reads them."""

from collections.abc import Mapping

import numpy as np

from tpu_grpo.config.schema import Lora
from tpu_grpo.models.decoder import Params
from tpu_grpo.models.lora import adapter_of
from tpu_grpo.protocols import Fields

WEIGHTS_FILE = "adapter_model.safetensors"
"""In a folder of adapters: the file that holds `adapter_tensors`."""


def adapter_tensors(params: Params, hf_names: Mapping[str, str], dtype: str) -> dict[str, np.ndarray]:
    """Each adapter's A as `[rank, inputs]` and B as `[outputs, rank]`, unscaled and under PEFT's names.

    `hf_names` gives each weight's name in a Hugging Face checkpoint, by its path. Qwix's A is `[*inputs, rank]` and its
    B is `[rank, *outputs]`, where attention has an axis of heads and one of channels. Tunix makes those two by a
    reshape, with no permutation, so a reshape joins them again.
    """
    tensors = {}
    for path, name in hf_names.items():
        adapter = adapter_of(path, params)
        if not adapter:
            continue
        a, b = (np.asarray(matrix).astype(dtype) for matrix in adapter)
        module, rank = f"base_model.model.{name.removesuffix('.weight')}", len(b)
        # safetensors writes an array's memory as it lies, whatever its strides.
        tensors[f"{module}.lora_A.weight"] = np.ascontiguousarray(a.reshape(-1, rank).T)
        tensors[f"{module}.lora_B.weight"] = np.ascontiguousarray(b.reshape(rank, -1).T)
    return tensors


def adapter_config(lora: Lora, base: str, revision: str | None) -> Fields:
    """The content of adapter_config.json. It has no key of PEFT's newer variants, which an older PEFT would refuse."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        # PEFT and vLLM declare an int, and both compute with a fraction too.
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": list(lora.projections),
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
    }
