"""The rows of Parquet files and of data sets that the `datasets` library loads."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from tpu_grpo.errors import InputError, RunError, may_pass
from tpu_grpo.tasks.rows import PlacedRow, image_refusal

if TYPE_CHECKING:  # slow to import
    import datasets

_BATCH_ROWS = 4096


def parquet_rows(path: epath.Path) -> Iterator[PlacedRow]:
    """The rows of one Parquet file, read a batch at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    source = f"{path}, row"
    try:
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream)
            for field in file.schema_arrow:
                # The layout in which `datasets` stores a picture, whatever the column's name.
                if "struct<bytes: binary, path: string>" in str(field.type):
                    raise InputError(f"{path}: {image_refusal(f'column {field.name!r}')}")
            rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield source, number, row
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Write it again.") from error


def dataset_files(folder: str, split: str, subset: str | None) -> list[str]:
    """The files that make up one split of a local data set folder."""
    import datasets

    with _explained(folder):
        files = datasets.load_dataset_builder(folder, subset).config.data_files
    return [str(file) for file in _choose_split(files, split, folder)]


def is_saved_dataset(folder: str) -> bool:
    """Whether `save_to_disk` wrote the folder, which `load_dataset` cannot read."""
    return any(Path(folder, marker).exists() for marker in ("dataset_dict.json", "state.json"))


def dataset_rows(name: str, split: str, subset: str | None) -> Iterator[PlacedRow]:
    """The rows of one split of a Hub data set or a local folder, with the types that `datasets` gives them."""
    import datasets

    with _explained(name):
        if is_saved_dataset(name):
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, subset, split=split)
    if isinstance(dataset, datasets.DatasetDict):
        dataset = _choose_split(dataset, split, name)
    yield from loaded_rows(dataset, f"{name} ({split})")


def loaded_rows(dataset: "datasets.Dataset", name: str) -> Iterator[PlacedRow]:
    """The rows of a `datasets.Dataset`, as plain Python values."""
    for column, feature in dataset.features.items():
        if "Image(" in repr(feature):
            raise InputError(f"{name}: {image_refusal(f'column {column!r}')}")
    source = f"{name}, row"
    number = 0
    for columns in dataset.with_format(None).iter(_BATCH_ROWS):
        for values in zip(*columns.values(), strict=True):
            number += 1
            yield source, number, dict(zip(columns, values, strict=True))


def _choose_split[T](splits: Mapping[str, T], split: str, name: str) -> T:
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}. Set data.split to one of: {', '.join(map(str, splits))}.")
    return splits[split]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    import datasets
    import httpx

    # A long download deserves its progress bar, but in a log file the bar is noise.
    silence = datasets.is_progress_bar_enabled() and not sys.stderr.isatty()
    if silence:
        datasets.disable_progress_bars()
    try:
        yield
    except (OSError, ValueError, RuntimeError, httpx.HTTPError, datasets.exceptions.DatasetsError) as error:
        reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        if may_pass(error) and not datasets.config.HF_HUB_OFFLINE:
            raise RunError(
                f"Cannot reach the Hugging Face Hub for {name!r} ({reason}). Check the network, or set "
                "data.path to a local file."
            ) from error
        raise InputError(
            f"Cannot load the data set {name!r}: {reason}. Check data.path, data.subset and data.split; "
            "a private or gated data set also needs HF_TOKEN."
        ) from error
    finally:
        if silence:
            datasets.enable_progress_bars()
