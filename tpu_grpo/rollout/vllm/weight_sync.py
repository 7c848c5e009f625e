"""Checks a sync before it happens. Tunix only logs a tensor that has no mapping, and pads a misshapen one."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from flax import nnx
from tunix.generate.mappings import MappingConfig
from tunix.generate.utils import build_flat_dict

from tpu_grpo.errors import InputError
from tpu_grpo.models import lora
from tpu_grpo.models.decoder import Params, flatten

if TYPE_CHECKING:
    from vllm.config import ModelConfig


class _Target(NamedTuple):
    paths: list[str]  # one a layer, where the actor stacks its layers along `layer_axis`
    shape: tuple[int, ...]
    dtype: jnp.dtype
    layer_axis: int | None


class WeightMap:
    """Which of the engine's tensors each of the actor's becomes."""

    def __init__(self, engine_state: nnx.State, mapping: MappingConfig, model_config: "ModelConfig") -> None:
        self._model = model_config
        # A hook or a transposition may change the shape on the way, and Tunix then checks the result.
        self._reshaped = {*(mapping.to_hf_hook_fns or ()), *(mapping.to_hf_transpose_keys or ())}
        tensors = [(path, x) for path, x in flatten(engine_state).items() if "rng" not in path]
        self._targets: dict[str, _Target] = {}
        for source, (x, path, axes) in build_flat_dict(tensors, mapping.to_hf_mappings or {}).items():
            if isinstance(x, list):  # the actor stacks these layers
                self._targets[source] = _Target(path, x[0].shape, x[0].dtype, axes.index("layer"))
            else:
                self._targets[source] = _Target([path], x.shape, x.dtype, None)
        # Without a mapping vLLM runs MaxText's own model, and MaxText checks that sync. Tunix refuses any other.
        self._direct = not mapping.to_hf_mappings
        tied = model_config.hf_config.tie_word_embeddings
        self._required = {path for path, _ in tensors if not (tied and "lm_head" in path)}

    def copies(self, params: Params, lora_scale: float | None) -> nnx.State:
        """Fresh arrays in the engine's dtype. The engine aliases what it is given, and later deletes it."""
        if not self._direct:
            self._check({name: x.shape for name, x in params.items() if not (lora_scale and lora.is_adapter(name))})
        dtypes = {name: target.dtype for name, target in self._targets.items()}
        weights = lora.merged(params, lora_scale)
        return nnx.from_flat_state(
            {tuple(name.split(".")): jnp.array(x, dtypes.get(name), copy=True) for name, x in weights}
        )

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        unmapped = [name for name in shapes if name not in self._targets]
        if unmapped:
            raise InputError(f"The weight mapping gives vLLM no place for the actor's {_some(unmapped)}.")
        unset = self._required - {path for name in shapes for path in self._targets[name].paths}
        if unset:
            sources = {path: name for name, target in self._targets.items() for path in target.paths}
            names = [f"{path} (from {sources[path]})" if path in sources else path for path in sorted(unset)]
            raise InputError(f"The sync has no tensor for vLLM's {_some(names)}, which would keep wrong values.")
        for name, found in shapes.items():
            paths, shape, _, axis = self._targets[name]
            expected = self._unpadded(paths[0], shape)
            if axis is not None:
                expected = (*expected[:axis], len(paths), *expected[axis:])
            # MaxText keeps a bias by heads, and Tunix flat.
            same = math.prod(found) == math.prod(expected) if "bias" in name else found == expected
            reshaped = name in self._reshaped or name.rpartition(".")[2] in self._reshaped
            if not same and not reshaped:
                raise InputError(f"The actor's {name} has shape {found}, but vLLM's {paths[0]} needs {expected}.")

    def _unpadded(self, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The engine pads heads to 128 channels, and repeats them until every chip has one."""
        heads, kv_heads = self._model.hf_text_config.num_attention_heads, self._model.get_total_num_kv_heads()
        width, dim = self._model.get_hidden_size(), self._model.get_head_size()
        shapes: dict[str, tuple[int, ...]] = {"o_proj.weight": (heads, dim, width)}
        for kind, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            shapes |= {f"{kind}_proj.weight": (width, count, dim), f"{kind}_proj.bias": (count * dim,)}
        return shapes.get(path.partition(".self_attn.")[2].replace("kernel", "weight"), shape)


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown
