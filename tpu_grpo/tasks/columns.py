"""Finding a column: how names are compared, which may hold the prompt, and what a cell holds."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping

ANSWER = "answer"
VERL_ANSWER = "reward_model.ground_truth"
ID_COLUMNS = ("id", "task_id")
CHAT_COLUMNS = ("conversations", "messages")
_USUAL_PROMPTS = ("prompt", "question")
_OTHER_PROMPTS = ("problem", *CHAT_COLUMNS)


def column_key(name: str) -> str:
    """The form in which names are compared, so that `Task ID` matches `task_id`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def prompt_keys(prompt_column: str | None) -> list[tuple[str, ...]]:
    """The columns that may hold the prompt, as `column_key` writes them, in ranks.

    Where the data has a column of one rank, those of the later ranks are ordinary columns.
    """
    return [_USUAL_PROMPTS, _OTHER_PROMPTS] if prompt_column is None else [(column_key(prompt_column),)]


def missing_prompt(prompt_column: str | None, found: Iterable[str]) -> str:
    """The message for data that has the columns `found` and no prompt column."""
    wanted = "'prompt' or 'question'" if prompt_column is None else repr(prompt_column)
    others = f", nor one of {', '.join(_OTHER_PROMPTS)}" if prompt_column is None else ""
    names = ", ".join(repr(name[:40]) for name in list(found)[:20]) or "nothing"
    return f"no {wanted} column{others}; found {names}. Set data.prompt_column to the column that holds the prompt."


def value_at(columns: Mapping[str, object], path: str) -> object:
    """The value under a name, or under a dotted path into mappings and lists. None if there is none."""
    if path in columns:
        return columns[path]
    by_key = {column_key(str(name)): value for name, value in columns.items()}
    if column_key(path) in by_key:
        return by_key[column_key(path)]
    first, _, rest = path.partition(".")
    inner = unpacked(by_key.get(column_key(first))) if rest else None
    if isinstance(inner, list | tuple):
        inner = {str(index): item for index, item in enumerate(inner)}
    return value_at(inner, rest) if isinstance(inner, Mapping) else None


def unpacked(value: object) -> object:
    """The mapping or list that a table's cell holds, as JSON or as pandas writes it. Any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return value


def is_blank(value: object) -> bool:
    """Whether a cell is empty, as JSON, pandas or a CSV file gives one."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def id_text(value: object) -> str:
    """An id or a flag as text. Data frames hold 7 as 7.0 in a column with gaps."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
