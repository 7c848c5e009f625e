"""A run's weights as a Hugging Face folder."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from safetensors.flax import save_file
from tunix.models import hf_mapping

from tpu_grpo.config.schema import PACK_MULTIPLE, Config
from tpu_grpo.errors import InputError
from tpu_grpo.models import lora, sharding
from tpu_grpo.models.architecture import as_list, read_json
from tpu_grpo.models.decoder import Params, flatten
from tpu_grpo.models.loading import tunix_config, tunix_module
from tpu_grpo.models.maxtext import as_tunix
from tpu_grpo.models.source import EXPORT_RECORD, model_folder
from tpu_grpo.models.tokenizer import save_tokenizer
from tpu_grpo.runs import storage
from tpu_grpo.runs.checkpoints import restore_weights
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import devices, terminal
from tpu_grpo.trainer import assembly
from tpu_grpo.trainer.inputs.loading import configured_model
from tpu_grpo.update.memory import PackSettings

FORMAT_VERSION = 1

_NO_UPDATE = PackSettings(tokens=PACK_MULTIPLE, remat=False)  # an export computes no pack


def write_export(config: Config, folder: RunFolder, out: str, step: int | None, dtype: str, adapters: bool) -> int:
    """Writes the folder `out` whole or not at all, and returns the step that it exported."""
    target = storage.locate(out)
    storage.check_writable(target.parent if storage.is_local(target) and not target.is_dir() else target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Choose another, so that nothing is replaced.")
    architecture, tokenizer = configured_model(config)
    assert tokenizer is not None  # no run starts without one
    cpu = devices.host_cpu()  # a chip cannot hold a large model whole
    with jax.default_device(cpu):
        model = assembly.load_actor(config, architecture, sharding.make_mesh([cpu]), _NO_UPDATE)
        trained = nnx.as_pure(nnx.state(model, nnx.LoRAParam if config.model.lora else nnx.Param))
        step, weights = restore_weights(folder, step, trained, assembly.base_weights(model))
        as_params, scale = as_tunix if config.model.maxtext else flatten, model.architecture.lora_scale
        base = as_params(model) if dtype != "float32" else None
        nnx.update(model, weights)
        merged = {path: x.astype(dtype) for path, x in lora.merged(as_params(model), scale)}
        if base is not None:
            lost = _rounded_away(base, lora.merged(as_params(model), scale), merged)
            terminal.say(f"Rounding to {dtype} takes away {lost:.1%} of the learned change. float32 keeps it all.")
        del base
        manifest = tunix_module(architecture, "params").build_to_hf_manifest(tunix_config(architecture, None))
        tensors = {name: np.ascontiguousarray(x) for name, x in hf_mapping.to_hf_impl(manifest, merged).items()}

    source = model_folder(config.model.source, weights=False)
    model_config = json.loads((source / "config.json").read_bytes()) | {"dtype": dtype, "torch_dtype": dtype}
    generation_file = source / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    if set(as_list(generation.get("eos_token_id"))) != set(architecture.stop_ids):
        generation["eos_token_id"] = list(architecture.stop_ids)  # or it would not stop where training did
    record = {"format_version": FORMAT_VERSION, "step": step}
    data = folder.config().data
    record |= data.model_dump(include={"system_prompt", "template_kwargs"})
    if not data.chat_template:
        record["chat_template"] = False
    with storage.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, so that one rename makes the folder appear whole.
        with tempfile.TemporaryDirectory(
            dir=target.parent if storage.is_local(target) else None, prefix=".export-"
        ) as scratch:
            staged = Path(scratch, "model")
            save_tokenizer(tokenizer, staged)
            save_file(tensors, staged / "model.safetensors", metadata={"format": "pt"})  # type: ignore[arg-type]
            files = {"config.json": model_config, "generation_config.json": generation, EXPORT_RECORD: record}
            for name, content in files.items():
                (staged / name).write_text(json.dumps(content, indent=2) + "\n")
            shutil.copymode(staged / "config.json", staged / "model.safetensors")  # safetensors makes it private
            storage.publish(staged, target)
    return step


def _rounded_away(base: Params, trained: Iterable[tuple[str, jax.Array]], rounded: Params) -> float:
    """The share of the summed change that is in weights which round to what their base's value rounds to."""
    lost = learned = 0.0
    for path, weight in trained:
        change = abs(weight.astype("float32") - base[path].astype("float32"))
        learned += float(change.sum())
        lost += float(change.sum(where=rounded[path] == base[path].astype(rounded[path].dtype)))
    return lost / learned if learned else 0.0
