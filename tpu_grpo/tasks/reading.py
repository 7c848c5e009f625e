"""Reading the tasks that `data.path` names, and choosing among them. JSON is read here, other formats beside it."""

import difflib
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence

import fsspec
from etils import epath

from tpu_grpo.config.decoding import text_lines
from tpu_grpo.config.limits import TOO_DEEP
from tpu_grpo.errors import InputError, RunError, classified, may_pass
from tpu_grpo.records import Task
from tpu_grpo.tasks import buckets
from tpu_grpo.tasks.arrow_sources import dataset_files, dataset_rows, is_saved_dataset, parquet_rows
from tpu_grpo.tasks.gym_sets import GYM_PREFIX, gym_rows
from tpu_grpo.tasks.rows import PlacedRow, Row, rows_to_tasks
from tpu_grpo.tasks.tables import table_rows

logger = logging.getLogger(__name__)

_UNREADABLE = (OSError, EOFError, zlib.error)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Excel names its tab-separated export `.txt`.
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet")
# `owner/name`, unless the name ends in something like a file extension.
HUB_ID = re.compile(r"\w[\w.-]*/(?!.*\.[A-Za-z]+$)[\w.-]+")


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
    buckets.check_readable(name)
    try:
        return rows_to_tasks(_rows(name, prompt_column, split, subset), name, prompt_column)
    except Exception as error:
        if buckets.is_bucket(name) and not isinstance(error, InputError) and buckets.is_refusal(error):
            raise buckets.refusal(name, error) from error
        unreadable = isinstance(error, _UNREADABLE) or may_pass(error)
        if isinstance(error, InputError | RunError) or not unreadable:
            raise
        raise classified(error, f"Cannot read {name}: {error}. Check that it is complete and readable.") from error


def select_tasks(tasks: Sequence[Task], task_ids: Sequence[str]) -> list[Task]:
    """The tasks with these ids or names, in the data set's order. An id takes precedence over a name."""
    wanted = {each.strip() for each in task_ids}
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


def read_lines(path: epath.Path) -> Iterator[str]:
    """The lines of a text file, which may be gzipped."""
    # Not `fsspec.open`, which gives a meaning to * and :: in a file's name.
    name = str(path) if "://" in str(path) else os.path.abspath(path)
    protocol, _ = fsspec.core.split_protocol(name)
    compression = "gzip" if path.suffix.lower() == ".gz" else None
    with fsspec.core.OpenFile(fsspec.filesystem(protocol), name, "rb", compression) as file:
        yield from text_lines(file, str(path))


def json_rows(lines: Iterator[str], name: str) -> Iterator[PlacedRow]:
    """Objects, one a line or in one list. The content decides which, since the extensions get mixed up."""
    source = f"{name}, line"
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            value = _parse_json(line.strip(), source, number)
        except InputError:  # The value may go on in the next lines.
            value = _parse_json("".join(itertools.chain([line], lines)), source, number)
        if isinstance(value, list):
            items = f"{name}, item" if number == 1 else f"{source} {number}, item"
            for position, item in enumerate(value, start=1):
                yield _placed(items, position, item)
        else:
            yield _placed(source, number, value)


def _parse_json(text: str, source: str, first_line: int) -> object:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + text.count("\n", 0, min(error.pos, len(text.rstrip())))
        if error.msg == "Extra data":
            raise InputError(
                f"{source} {line}: more follows the end of a JSON value, as when pretty-printed objects are run "
                "together. Write one object a line with nothing after it, as `jq -c .` does, or put all in one list."
            ) from None
        # A row that lacks its closing brace is noticed only where the next one starts, so both lines are named.
        is_last_comma = text[: error.pos].rstrip().endswith(",") and text.startswith(("]", "}"), error.pos)
        cause = "a comma that nothing follows, before" if is_last_comma else f"{error.msg.removesuffix(' at')} at"
        fault = f"{cause} column {error.colno} of line {line}"
        raise InputError(f"{source} {first_line}: not valid JSON ({fault}). Correct or complete it.") from None
    except RecursionError:
        raise InputError(f"{source} {first_line}: {TOO_DEEP}. Flatten that row.") from None
    except ValueError as error:
        later = " or later" if "\n" in text else ""
        raise InputError(f"{source} {first_line}{later}: {error}. Correct that row.") from None


def _unique_keys(pairs: list[tuple[str, object]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice in {row!r:.60}")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)  # json.loads would make one for each line


def _placed(source: str, number: int, value: object) -> PlacedRow:
    if not isinstance(value, dict):
        raise InputError(
            f"{source} {number}: found {value!r:.60} where a row should be. "
            'Write each row as an object, such as {"prompt": "..."}.'
        )
    return source, number, value


def _task_name(task: Task) -> str | None:
    name = task.columns.get("name")
    return None if name is None else str(name).strip()


def _rows(name: str, prompt_column: str | None, split: str, subset: str | None) -> Iterator[PlacedRow]:
    path = epath.Path(name)
    if name.startswith(GYM_PREFIX):
        yield from gym_rows(name)
    elif not path.exists():
        if not HUB_ID.fullmatch(name) or path.parent.exists():
            raise InputError(_no_such_file(path))
        yield from dataset_rows(name, split, subset)
    elif not path.is_dir():
        yield from _file_rows(path, prompt_column)
    elif is_saved_dataset(name):
        yield from dataset_rows(name, split, subset)
    else:
        files = dataset_files(name, split, subset)
        if all(_suffix(file) in _SUFFIXES for file in files):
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


def _file_rows(path: epath.Path, prompt_column: str | None) -> Iterator[PlacedRow]:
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
