"""Reading the tasks of a file, a data set folder or a Hub data set, and choosing among them."""

import difflib
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from tpu_grpo.config.decoding import read_lines
from tpu_grpo.errors import InputError, RunError, classified, may_pass
from tpu_grpo.records import Task
from tpu_grpo.tasks.arrow_sources import dataset_files, dataset_rows, is_saved_dataset, parquet_rows
from tpu_grpo.tasks.gym_sets import GYM_PREFIX, gym_rows
from tpu_grpo.tasks.json_files import json_rows
from tpu_grpo.tasks.rows import Row, rows_to_tasks
from tpu_grpo.tasks.tables import table_rows

logger = logging.getLogger(__name__)

_UNREADABLE = (OSError, EOFError, zlib.error)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Excel names its tab-separated export `.txt`.
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet")
# `owner/name`, unless the name ends in something like a file extension.
_HUB_ID = re.compile(r"\w[\w.-]*/(?!.*\.[A-Za-z]+$)[\w.-]+")


def read_tasks(
    path: str | os.PathLike[str],
    *,
    prompt_column: str | None = None,
    split: str = "train",
    subset: str | None = None,
) -> list[Task]:
    """Read a JSONL, JSON, CSV, TSV or Parquet file, or one split of a data set folder or Hub data set."""
    name = os.path.expanduser(path)
    if not name.strip():
        raise InputError("data.path is empty. Set it to a data file or to the id of a Hub data set.")
    try:
        tasks = rows_to_tasks(_rows(name, prompt_column, split, subset), prompt_column)
    except Exception as error:
        unreadable = isinstance(error, _UNREADABLE) or may_pass(error)
        if isinstance(error, InputError | RunError) or not unreadable:
            raise
        raise classified(error, f"Cannot read {name}: {error}. Check that it is complete and readable.") from error
    if not tasks:
        raise InputError(f"{name} has no rows. Add at least one row with a prompt.")
    return tasks


def select_tasks(tasks: Sequence[Task], task_ids: Iterable[int | str]) -> list[Task]:
    """The tasks with these ids or names, in the data set's order. An id takes precedence over a name."""
    if isinstance(task_ids, str | int):  # A lone string would otherwise be taken letter by letter.
        task_ids = [task_ids]
    wanted = {str(each).strip() for each in task_ids}
    if not wanted:
        raise InputError("data.task_ids is empty. List at least one id, or remove it to use every task.")
    ids = wanted.intersection(task.id for task in tasks)
    names = wanted - ids
    selected = [task for task in tasks if task.id in ids or _task_name(task) in names]
    unknown = sorted(names.difference(map(_task_name, selected)))
    if unknown:
        examples = ", ".join(repr(_task_name(task) or task.id) for task in tasks[:3])
        raise InputError(
            f"data.task_ids: no task has the id or name {', '.join(map(repr, unknown[:10]))}. "
            f"Choose among the {len(tasks)} tasks of the data set, which starts with {examples}."
        )
    return selected


def _task_name(task: Task) -> str | None:
    name = task.columns.get("name")
    return None if name is None else str(name).strip()


def _rows(name: str, prompt_column: str | None, split: str, subset: str | None) -> Iterator[Row]:
    path = epath.Path(name)
    if name.startswith(GYM_PREFIX):
        yield from gym_rows(name)
    elif not path.exists():
        if not _HUB_ID.fullmatch(name) or path.parent.exists():
            raise InputError(_no_such_file(path))
        yield from dataset_rows(name, split, subset)
    elif not path.is_dir():
        yield from _file_rows(path, prompt_column)
    elif is_saved_dataset(name):
        yield from dataset_rows(name, split, subset)
    else:
        files = dataset_files(name, split, subset)
        if _all_readable(files):
            _warn_of_guess(path, files, split)
            # `datasets` would guess the types in CSV and JSON files, and turn 007 into 7.
            for file in files:
                yield from _file_rows(epath.Path(file), prompt_column)
        else:
            yield from dataset_rows(name, split, subset)


def _warn_of_guess(folder: epath.Path, files: list[str], split: str) -> None:
    """With no split in the files' names and no data set card, `datasets` takes all files of the commonest type."""
    names = [os.path.relpath(file, folder) for file in files]
    others = [each for each in folder.iterdir() if _suffix(each.name) in _SUFFIXES]
    if len(others) > 1 and not (folder / "README.md").exists() and not all(split in name for name in names):
        logger.warning("The %r split of %s is taken to be: %s.", split, folder, ", ".join(names))


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def _all_readable(files: list[str]) -> bool:
    return all(_suffix(file) in _SUFFIXES for file in files)


def _file_rows(path: epath.Path, prompt_column: str | None) -> Iterator[Row]:
    suffix = _suffix(path.name)
    if suffix in _JSON_SUFFIXES:
        return json_rows(read_lines(path), str(path))
    if suffix in _DELIMITERS:
        return table_rows(read_lines(path), str(path), _DELIMITERS[suffix], prompt_column)
    if suffix == ".parquet":
        return parquet_rows(path)
    raise InputError(f"{path}: unknown file type. Save the data as .jsonl, .json, .csv, .tsv or .parquet.")


def _no_such_file(path: epath.Path) -> str:
    siblings = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, siblings, n=1)
    if close:
        return f"{path}: no such file. Did you mean {path.parent / close[0]}?"
    return f"{path}: no such file. Set data.path to a data file, or to a Hub data set as 'owner/name'."
