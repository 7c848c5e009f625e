"""Refuses a checkpoint that holds more than we would read. Tunix's loader passes over such tensors in silence."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_BUFFER = re.compile(r".*\.(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|masked_bias|causal_mask)")
"""Older checkpoints store these tables, which follow from config.json."""
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
_ROWS_AT_ONCE = 8192


def check_tensors(folder: Path, read: Collection[str] | None = None, *, tied: bool = False) -> None:
    """`read` names the tensors that the loader takes; without it, only the files, the dtypes and a `tied` head count.

    A tied model may also repeat its embedding as its head.
    """
    with contextlib.ExitStack() as stack:
        tensors: Fields = {}
        for path in sorted(folder.glob("*.safetensors")):
            if path.name.startswith("consolidated"):  # the same weights again, in their makers' own layout
                continue
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except (OSError, SafetensorError) as error:
                raise InputError(f"Cannot load the weights in {path}: {error}. Download them again.") from error
            names = file.keys()
            repeated = sorted(tensors.keys() & names)
            if repeated:
                raise InputError(f"{path} holds {repeated[0]}, and so does another file there. Remove the stale one.")
            tensors |= {name: file.get_slice(name) for name in names}

        if read is None:
            read = {name for name in tensors if not _BUFFER.fullmatch(name) and not (tied and name == _HEAD)}
        unread = [name for name in tensors if name not in read and name != _HEAD and not _BUFFER.fullmatch(name)]
        if unread:
            raise InputError(
                f"The model in {folder} has {len(unread)} tensors that training would drop, such as "
                f"{', '.join(unread[:3])}. It may be quantised, have adapters that are not merged, or not match its "
                "config.json. Use a plain checkpoint."
            )
        for name, tensor in tensors.items():
            if name in read and tensor.get_dtype() not in _PLAIN_DTYPES:
                raise InputError(
                    f"The model in {folder} is quantised: {name} is {tensor.get_dtype()}. Use a plain one."
                )
        has_unread_head = _HEAD not in read and _HEAD in tensors and _EMBEDDING in tensors
        if has_unread_head and not _equal(tensors[_HEAD], tensors[_EMBEDDING]):
            raise InputError(
                f"The model in {folder} has an lm_head of its own, but its config.json ties that to the embedding. "
                "Set tie_word_embeddings to false there."
            )


def _equal(a: Any, b: Any) -> bool:
    if a.get_shape() != b.get_shape():
        return False
    rows = a.get_shape()[0]
    blocks = [slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE)]
    return all(np.array_equal(a[block].astype(np.float32), b[block].astype(np.float32)) for block in blocks)
