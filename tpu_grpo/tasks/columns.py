"""Finding a column: how names are compared, which may hold the prompt, and which hold answers or credentials."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.system import credentials

ANSWER = "answer"
VERL_ANSWER = "reward_model.ground_truth"
ID_COLUMNS = ("id", "task_id")
CHAT_COLUMNS = ("conversations", "messages")
_USUAL_PROMPTS = ("prompt", "question")
_OTHER_PROMPTS = ("problem", *CHAT_COLUMNS)
_ROWS_TRIED = 100  # in a column whose name does not tell whether it holds a credential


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


def answer_of(task: Task) -> object:
    """The `answer` column, or where that is blank the ground truth of verl's layout, if there is one.

    The latter is looked up and not copied into the task, since stored runs know their data by its columns.
    """
    answer = task.columns.get(ANSWER)
    truth = value_at(task.columns, VERL_ANSWER) if is_blank(answer) else None
    return answer if truth is None else truth


def has_answers(tasks: Sequence[Task]) -> bool:
    """Whether any of the tasks has an answer."""
    names = {name for task in tasks for name in task.columns}
    may_have = ANSWER in names or any(column_key(name).startswith("reward_model") for name in names)
    return may_have and any(answer_of(task) is not None for task in tasks)


def with_answers(tasks: Sequence[Task], path: str) -> list[Task]:
    """The tasks with the value at `path` for their `answer` column."""
    answers = [value_at(task.columns, path) for task in tasks]
    if all(answer is None for answer in answers):
        found = ", ".join(repr(name[:60]) for name in _paths(tasks[0].columns)[:20]) or "only a prompt"
        raise InputError(f"data.answer_column: no row has a value at {path!r}. The first row has {found}.")
    pairs = zip(tasks, answers, strict=True)
    return [Task(task.id, task.messages, task.columns | {ANSWER: answer}) for task, answer in pairs]


def credentials_in_columns(tasks: Sequence[Task]) -> dict[str, set[str]]:
    """The credentials of each column that is named for one, or that repeats a few which the first row shows."""

    def of(task: Task, column: str) -> list[str]:
        found = credentials.literals(task.columns.get(column), column)
        return [text for _, text, is_plain in found if is_plain and len(text) >= credentials.SHORTEST]

    found = {}
    for name in set().union(*(task.columns for task in tasks)) - {"secret"}:  # that is what a game's player must guess
        is_sure = credentials.is_credentials_name(name)
        if is_sure or any(credentials.looks_random(text) for text in of(tasks[0], name)):
            texts = {text for task in tasks[: None if is_sure else _ROWS_TRIED] for text in of(task, name)}
            # Ids and hashes look random too, but they differ from row to row.
            if texts and (is_sure or len(texts) <= min(len(tasks), _ROWS_TRIED) / 2):
                found[name] = texts
    return dict(sorted(found.items()))


def _paths(columns: Mapping[str, object]) -> list[str]:
    paths = []
    for name, value in columns.items():
        paths += [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
    return paths
