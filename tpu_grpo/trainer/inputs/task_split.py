"""Which tasks a run trains on, which it holds out, and what of them must stay hidden. No JAX."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tpu_grpo.config.schema import IN_PYTHON, Config, Data
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.runs import earlier_releases
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import credentials, redaction, terminal
from tpu_grpo.tasks.columns import ANSWER, ID_COLUMNS, value_at
from tpu_grpo.tasks.objects import tasks_from
from tpu_grpo.tasks.reading import read_tasks, select_tasks
from tpu_grpo.tasks.rows import answer_of, refuse_whole_answer
from tpu_grpo.tasks.stream import ReadyTask, TaskPreparer
from tpu_grpo.trainer.inputs.arguments import Supplied

_ROWS_TRIED = 100  # in a column whose name does not tell whether it holds a credential
_LONGEST_SPLIT = 1 << 20  # a list of a longer text's words would take too much memory


def read_data(
    config: Config, run: RunFolder | None = None, supplied: Supplied | None = None
) -> tuple[list[Task], list[Task]]:
    """The training tasks and the held-out ones. A run that has started in the folder `run` keeps its split.

    From here on, the credentials in their columns are hidden.
    """
    data, held_out = config.data, config.eval
    supplied = supplied or Supplied()
    if data.path == IN_PYTHON:
        tasks = _supplied_tasks(supplied.tasks, "tasks", "data.path", data)
    else:
        tasks = read_tasks(data.path, prompt_column=data.prompt_column, split=data.split, subset=data.subset)
    if data.answer_column:
        tasks = with_answers(tasks, data.answer_column)
    if data.task_ids is not None:
        tasks = select_tasks(tasks, data.task_ids)
    eval_tasks = []
    if held_out.path == IN_PYTHON:
        eval_tasks = _supplied_tasks(supplied.eval_tasks, "eval_tasks", "eval.path", data)
    elif held_out.path:
        subset = held_out.subset or (data.subset if held_out.path == data.path else None)
        try:
            eval_tasks = read_tasks(
                held_out.path, prompt_column=data.prompt_column, split=held_out.split, subset=subset
            )
        except InputError as error:
            raise InputError(re.sub(r"(?<= )data\.(path|split|subset)\b", r"eval.\1", str(error))) from error
    elif held_out.holdout:
        # An environment, an agent or a hook may make a different task of each row with one prompt.
        content = _whole_row if config.episode.played or data.task_hook else _prompt_text
        tasks, eval_tasks = _hold_out(tasks, held_out.holdout, content, run)
    if held_out.path and data.answer_column:
        eval_tasks = _with_held_out_answers(eval_tasks, data.answer_column)
    eval_tasks = eval_tasks[: held_out.max_tasks]
    for each in (tasks, eval_tasks):
        redaction.remember_values(set().union(*credentials_in_columns(each).values()))
    return tasks, eval_tasks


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


def fingerprint(tasks: Sequence[Task]) -> str:
    """Of the tasks' ids, messages and columns."""
    encode = json.JSONEncoder(default=_alike_in_every_process).encode
    digest = hashlib.sha256()
    for task in tasks:
        content = (task.id, task.messages, task.columns)
        try:
            text = encode(content)
        except TypeError:  # a key that JSON cannot hold, such as a tuple
            text = encode(_alike_in_every_process(content))
        digest.update(text.encode())
    return f"{len(tasks)} tasks, digest {digest.hexdigest()[:16]}"


def usable_eval_tasks(
    eval_tasks: Sequence[Task], trained_on: Sequence[Task], preparer: TaskPreparer
) -> list[ReadyTask]:
    """The held-out tasks that fit, with a warning for those that do not, or that training also sees."""
    if not eval_tasks:
        return []
    usable = [ready for ready in map(preparer.prepare, eval_tasks) if ready is not None]
    if not usable:
        raise InputError("Every evaluation prompt is longer than rollout.max_prompt_tokens. Raise that limit.")
    too_long = len(eval_tasks) - len(usable)
    if too_long:
        terminal.warn(f"{too_long} evaluation prompts are longer than rollout.max_prompt_tokens, and left out.")
    held_out = [_prompt_text(ready.task) for ready in usable]
    seen = set(held_out).intersection(map(_prompt_text, trained_on))
    overlap = [ready.task.id for ready, prompt in zip(usable, held_out, strict=True) if prompt in seen]
    if overlap:
        terminal.warn(
            f"{len(overlap)} of {len(usable)} evaluation prompts also occur in training (the first is task "
            f"{overlap[0]}), so the evaluation may flatter the model."
        )
    return usable


def _alike_in_every_process(value: object) -> object:
    """What stands in a fingerprint for a value that is not JSON. A set's order and an object's address would differ."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(_alike_in_every_process, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_alike_in_every_process, value), key=repr)
    if isinstance(value, dict):
        return _alike_in_every_process(list(value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
        return _alike_in_every_process([type(value).__name__, shown])
    return str(value) if isinstance(value, bytes) else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _supplied_tasks(given: Iterable[object] | None, name: str, key: str, data: Data) -> list[Task]:
    if given is None:
        raise InputError(
            f"This run's {name} lived only in the Python program that started it. Go on from Python with "
            f"GRPOTrainer(config, {name}=...), or override {key} with a file that holds them."
        )
    return tasks_from(given, name, data.prompt_column)


def with_answers(tasks: Sequence[Task], path: str) -> list[Task]:
    """The tasks with the value at `path` for their `answer` column, which their prompts must not show."""
    answered = [Task(task.id, task.messages, task.columns | {ANSWER: value_at(task.columns, path)}) for task in tasks]
    if all(task.columns[ANSWER] is None for task in answered):
        found = ", ".join(repr(name[:60]) for name in _paths(tasks[0].columns)[:20]) or "only a prompt"
        raise InputError(f"data.answer_column: no row has a value at {path!r}. The first row has {found}.")
    for task in answered:
        refuse_whole_answer(task, f"task {task.id}")
    return answered


def _paths(columns: Mapping[str, object]) -> list[str]:
    paths = []
    for name, value in columns.items():
        paths += [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
    return paths


def _with_held_out_answers(tasks: list[Task], column: str) -> list[Task]:
    """A benchmark often has another layout than the training data."""
    if any(value_at(task.columns, column) is not None for task in tasks):
        return with_answers(tasks, column)
    if all(answer_of(task) is None for task in tasks):
        raise InputError(f"The tasks of eval.path have neither data.answer_column ({column!r}) nor 'answer'. Add one.")
    terminal.warn(f"The tasks of eval.path have no {column!r}, so their own answers are used.")
    return [Task(task.id, task.messages, task.columns | {ANSWER: answer_of(task)}) for task in tasks]


def _hold_out(
    tasks: Sequence[Task], count: int, content: Callable[[Task], str], run: RunFolder | None
) -> tuple[list[Task], list[Task]]:
    # By a hash of the id: files are often sorted by topic or difficulty, so the last rows are no sample.
    ranked = sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())
    held_out = _with_copies(ranked, count, content)
    plain = ranked[:count]
    if held_out != plain and earlier_releases.held_out_no_copies(run, lambda: fingerprint(_without(tasks, plain))):
        held_out = plain
    if len(held_out) == len(tasks):
        reason = ", since all copies of a prompt are held out together" if count < len(tasks) else ""
        raise InputError(
            f"eval.holdout ({count}) leaves none of the {len(tasks)} tasks to train on{reason}. "
            "Lower it, or set eval.holdout=null."
        )
    return _without(tasks, held_out), held_out


def _with_copies(ranked: Sequence[Task], count: int, content: Callable[[Task], str]) -> list[Task]:
    """The first tasks and all their copies, until there are `count` or more."""
    copies = dict.fromkeys(map(content, ranked[:count]), 0)
    candidates = [task for task in ranked if content(task) in copies]
    for task in candidates:
        copies[content(task)] += 1
    chosen, total = set(), 0
    for text, number in copies.items():
        if total < count:
            chosen.add(text)
            total += number
    return [task for task in candidates if content(task) in chosen]


def _without(tasks: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
    ids = {task.id for task in held_out}
    return [task for task in tasks if task.id not in ids]


def _whole_row(task: Task) -> str:
    """The prompt, and every column but the id."""
    columns = sorted(pair for pair in task.columns.items() if pair[0] not in ID_COLUMNS)
    return repr((_prompt_text(task), columns))


def _prompt_text(task: Task) -> str:
    """The contents of its messages, with all white space alike."""
    contents = " ".join(str(message.get("content")) for message in task.messages)
    return " ".join(contents.split()) if len(contents) <= _LONGEST_SPLIT else contents
