"""Hugging Face checkpoints as Tunix models."""

import dataclasses
import importlib
import os
from types import ModuleType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tunix.models import hf_mapping
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3

from tpu_grpo.config.schema import Dtype
from tpu_grpo.errors import InputError
from tpu_grpo.models import llama, sharding
from tpu_grpo.models.architecture import Architecture, LoadedModel
from tpu_grpo.models.source import describe_model, model_folder
from tpu_grpo.models.tensors import check_tensors
from tpu_grpo.protocols import Tokenizer

_CLASSES = {"llama": Llama3, "qwen2": Qwen2, "qwen3": Qwen3}
_SHAPE_FIELDS = (
    "num_layers",
    "vocab_size",
    "embed_dim",
    "hidden_dim",
    "num_heads",
    "num_kv_heads",
    "head_dim",
)


def load_model(
    name: str | os.PathLike[str], dtype: DTypeLike = "float32", *, mesh: Mesh | None = None, remat: bool = False
) -> tuple[nnx.Module, Tokenizer | None]:
    """Loads a Llama, Qwen2 or Qwen3 model from a Hub id or a folder, and returns `(model, tokenizer)`.

    The model is Tunix's class with float32 weights; `dtype` (float32 or bfloat16) is what it computes in.
    `mesh` has the axes `fsdp` and `tp`. The tokenizer is None if the folder holds none.
    """
    dtype = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if dtype not in get_args(Dtype):
        raise InputError(f"dtype must be float32 or bfloat16, not {dtype}.")
    architecture, tokenizer = describe_model(name)
    architecture = dataclasses.replace(architecture, dtype=dtype, remat=remat)
    if mesh is None and not jax.sharding.get_mesh().empty:
        mesh = jax.sharding.get_mesh()
    # jax.make_mesh gives Explicit axes, under which neither Tunix's models nor our decoder run.
    mesh = None if mesh is None else Mesh(mesh.devices, mesh.axis_names)
    with jax.set_mesh(None):
        return load_weights(name, architecture, mesh), tokenizer


def load_weights(
    name: str | os.PathLike[str], architecture: Architecture, mesh: Mesh | None, stored_as: str = "float32"
) -> LoadedModel:
    """Tunix's model with the checkpoint's weights, held in the dtype `stored_as` and sharded over the mesh."""
    folder, config = model_folder(name), tunix_config(architecture, mesh)
    params = tunix_module(architecture, "params")
    check_tensors(folder, hf_mapping.active_source_keys(params.build_from_hf_manifest(config)))
    try:
        model = params.create_model_from_safe_tensors(str(folder), config, mesh, jnp.dtype(stored_as))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the weights of {os.fspath(name)!r}: {error}") from error
    first_weight = jax.tree.leaves(nnx.state(model))[0]
    if sharding.platform(sharding.mesh_of(first_weight)) == "cpu":
        # On CPU the loader's arrays can alias its memory map, which changes when the file does.
        nnx.update(model, jax.tree.map(jnp.copy, nnx.state(model)))
    return _adopt(model, architecture)


def abstract_model(architecture: Architecture, mesh: Mesh, stored_as: str = "float32") -> LoadedModel:
    """The model with sharded shapes in place of weights."""
    config = tunix_config(architecture, mesh)
    model = nnx.eval_shape(lambda: _CLASSES[architecture.family](config, rngs=nnx.Rngs(0)))
    state = nnx.state(model)
    shapes = jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, stored_as, sharding=layout),
        nnx.as_pure(state),
        nnx.as_pure(nnx.get_named_sharding(state, mesh)),
    )
    nnx.update(model, shapes)
    return _adopt(model, architecture)


def architecture_of(model: nnx.Module) -> Architecture:
    """The architecture of a model from `load_model`, or of one that Tunix built."""
    known = getattr(model, "architecture", None)
    has_adapters = bool(jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    if has_adapters and (known is None or not known.lora_scale):
        raise InputError("This model has LoRA adapters whose scale we cannot read. Use the trainer's model.lora.")
    if known:
        return known
    family = next((name for name, cls in _CLASSES.items() if isinstance(model, cls)), None)
    if family is None or getattr(model.config, "num_experts", None):
        raise InputError(f"{type(model).__name__} is not supported: use a dense Llama, Qwen2 or Qwen3 model.")
    config = model.config
    if family == "llama" and config.rope_theta != llama.STOCK_THETA:
        raise InputError(
            f"Tunix's Llama3 ignores rope_theta={config.rope_theta}, so its logprobs are wrong. "
            "Load the model with tpu_grpo.load_model, which corrects that."
        )
    return Architecture(
        family=family,
        **{field: getattr(config, field) for field in _SHAPE_FIELDS},
        norm_eps=config.norm_eps,
        rope_theta=config.rope_theta,
        tied=not hasattr(model, "lm_head"),
        dtype=jnp.dtype(getattr(config, "dtype", jnp.float32)).name,
    )


def tunix_module(architecture: Architecture, name: str) -> ModuleType:
    """A module of Tunix's package for this family, such as `model` or `params`."""
    package = _CLASSES[architecture.family].__module__.rpartition(".")[0]
    return importlib.import_module(f"{package}.{name}")


def _adopt(model: nnx.Module, architecture: Architecture) -> LoadedModel:
    model.architecture = architecture
    if architecture.family == "llama":
        llama.correct(model, architecture)
    return model


def tunix_config(a: Architecture, mesh: Mesh | None) -> Any:
    """Tunix's ModelConfig for the architecture, with each weight left whole along axes that do not divide."""
    module = tunix_module(a, "model")
    layout = module.ShardingConfig.get_default_sharding()
    if mesh is not None:
        shapes = {
            "emb_vd": (a.vocab_size, a.embed_dim),
            "emb_dv": (a.embed_dim, a.vocab_size),
            "q_weight_dnh": (a.embed_dim, a.num_heads, a.head_dim),
            "kv_weight_dnh": (a.embed_dim, a.num_kv_heads, a.head_dim),
            "o_weight_nhd": (a.num_heads, a.head_dim, a.embed_dim),
            "ffw_weight_df": (a.embed_dim, a.hidden_dim),
            "ffw_weight_fd": (a.hidden_dim, a.embed_dim),
            "qkv_bias": (a.num_kv_heads,),
            "rms_norm_weight": (1,),
        }
        specs = {k: sharding.fit(mesh, s, getattr(layout, k)) for k, s in shapes.items() if hasattr(layout, k)}
        layout = dataclasses.replace(layout, **specs)
    family: dict[str, object]
    if a.family == "llama":
        family = {"weight_tying": a.tied}
    else:
        family = {"use_tied_embedding": a.tied, "dtype": jnp.dtype(a.dtype)}
    return module.ModelConfig(
        **{field: getattr(a, field) for field in _SHAPE_FIELDS},
        rope_theta=a.rope_theta,
        norm_eps=a.norm_eps,
        shd_config=layout,
        remat_config=module.RematConfig.DECODER if a.remat else module.RematConfig.NONE,
        **family,
    )
