"""The tasks that a Python program holds: a `datasets.Dataset`, rows, or `Task`s."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping

from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.tasks.arrow_sources import loaded_rows
from tpu_grpo.tasks.rows import PlacedRow, checked_tasks, rows_to_tasks

_WHAT_TO_GIVE = "Give a datasets.Dataset, a list of rows such as {'prompt': '...'}, or a list of Task."


def tasks_from(given: object, name: str, prompt_column: str | None = None) -> list[Task]:
    """The tasks in `given`, under the rules for a file's rows. Errors call it `name`."""
    items = _items(given, name)
    tasks = [item for item in items if isinstance(item, Task)]
    if tasks and len(tasks) == len(items):
        return checked_tasks(tasks, f"{name}, item")
    return rows_to_tasks(_rows(items, f"{name}, row"), name, prompt_column)


def _items(given: object, name: str) -> list[object]:
    datasets = sys.modules.get("datasets")  # slow to import, and whoever holds a Dataset has done so
    if datasets and isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise InputError(f"{name} has the splits {', '.join(map(str, given))}. Give one of them.")
    if datasets and isinstance(given, datasets.IterableDataset):
        raise InputError(f"{name} is a stream, but all tasks are held in memory. Give list({name}.take(n)).")
    if datasets and isinstance(given, datasets.Dataset) and given.format["type"] != "custom":  # `with_transform`
        return [row for _, _, row in loaded_rows(given, name)]
    if isinstance(given, str | os.PathLike):
        raise InputError(f"{name} is {given!r:.60}. A file or a Hub data set is named in the config. {_WHAT_TO_GIVE}")
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} is a {type(given).__name__}. {_WHAT_TO_GIVE}")
    return list(given)


def _rows(items: Iterable[object], source: str) -> Iterator[PlacedRow]:
    for number, item in enumerate(items, start=1):
        if not isinstance(item, Mapping):
            raise InputError(f"{source} {number}: found {item!r:.60} where a row should be. {_WHAT_TO_GIVE}")
        if not all(isinstance(key, str) for key in item):
            raise InputError(f"{source} {number}: the columns are {list(item)!r:.60}. Name each with text.")
        yield source, number, {key: _plain(value) for key, value in item.items()}


def _plain(value: object) -> object:
    """A data frame's rows hold NumPy's numbers and arrays where a file has plain numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value
