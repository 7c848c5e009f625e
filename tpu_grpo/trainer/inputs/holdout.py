"""Holds tasks out of a source, and the same ones again for as long as the run lasts. No JAX.

They are first chosen by their ids, which move when a row is removed. So the run records them by their content.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Sequence

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields
from tpu_grpo.records import Task
from tpu_grpo.runs import earlier_releases
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.tasks.columns import ID_COLUMNS
from tpu_grpo.tasks.digests import digest_of, fingerprint

_LONGEST_SPLIT = 1 << 20  # a list of a longer text's words would take too much memory


def prompt_text(task: Task) -> str:
    """The contents of its messages, with all white space alike."""
    contents = " ".join(str(message.get("content")) for message in task.messages)
    return " ".join(contents.split()) if len(contents) <= _LONGEST_SPLIT else contents


def _whole_row(task: Task) -> object:
    """The prompt, and every column but the id."""
    return prompt_text(task), sorted(pair for pair in task.columns.items() if pair[0] not in ID_COLUMNS)


_CONTENTS: dict[str, Callable[[Task], object]] = {
    "prompt": prompt_text,
    "row": _whole_row,
    "id and prompt": lambda task: (task.id, prompt_text(task)),
}
"""By its name in holdout.json, what two tasks must share to be copies."""


@dataclasses.dataclass(frozen=True)
class Split:
    """A source's tasks to train on, and for each value of `holdout` that a set gives, those that it holds out."""

    tasks: list[Task]
    held_out: dict[int, list[Task]]
    record: Fields
    """For holdout.json. By that value: what the tasks are known `by`, and their ids and digests."""
    is_new: bool
    """Whether some were chosen just now, and not taken from the run's record."""


def split(tasks: list[Task], counts: Collection[int], config: Config, recorded: Fields, run: RunFolder | None) -> Split:
    """`config` is the source's, and `recorded` the `record` of its last split. A larger holdout contains a smaller."""
    # An environment, an agent or a hook may make a different task of each row with one prompt.
    by = "row" if config.episode.played or config.data.task_hook else "prompt"
    held_out, record, excluded = {}, {}, set()
    for count in sorted(counts):
        large_enough = [size for size in map(int, recorded) if size >= count]
        if large_enough:
            record[str(count)] = _first_of(recorded[str(min(large_enough))], count)
            held_out[count], copies = _find_again(tasks, record[str(count)])
        else:
            held_out[count] = copies = _choose(tasks, count, by, run)
            record[str(count)] = _record(tasks, copies, by)
        excluded |= {task.id for task in copies}
        if not held_out[count]:
            raise InputError(
                "None of the tasks that the run has held out is left in the data. Restore them, or evaluate on a file."
            )
        if len(excluded) == len(tasks):
            reason = ", since all copies of a prompt are held out together" if count < len(tasks) else ""
            raise InputError(
                f"eval.holdout ({count}) leaves none of the {len(tasks)} tasks to train on{reason}. "
                "Lower it, or set eval.holdout=null."
            )
    is_new = max(counts, default=0) > max(map(int, recorded), default=0)
    return Split(_without(tasks, excluded), held_out, record, is_new)


def recognises(tasks: Sequence[Task], recorded: Fields) -> bool:
    """Whether these are the tasks of the source that made this record: most of what it held out is among them."""
    largest = recorded[max(recorded, key=int)]
    return 2 * len(_find_again(tasks, largest)[0]) > len(largest["tasks"])


def _choose(tasks: Sequence[Task], count: int, by: str, run: RunFolder | None) -> list[Task]:
    # By a hash of the id: files are often sorted by topic or difficulty, so the last rows are no sample.
    ranked = sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())
    held_out, plain = _with_copies(ranked, count, lambda task: repr(_CONTENTS[by](task))), ranked[:count]
    ids = {task.id for task in plain}
    if held_out != plain and earlier_releases.held_out_no_copies(run, lambda: fingerprint(_without(tasks, ids))):
        return plain
    return held_out


def _record(tasks: Sequence[Task], held_out: Sequence[Task], by: str) -> Fields:
    """By their ids too, if their digests would also find others: objects in a column may all look alike."""
    record = {"by": by, "tasks": [[task.id, digest_of(_CONTENTS[by](task))] for task in held_out]}
    _, found = _find_again(tasks, record)
    return record if len(found) == len(held_out) else _record(tasks, held_out, "id and prompt")


def _first_of(record: Fields, count: int) -> Fields:
    """The record of a holdout of `count` within this one."""
    return record | {"tasks": _with_copies(record["tasks"], count, lambda entry: entry[1])}


def _find_again(tasks: Sequence[Task], record: Fields) -> tuple[list[Task], list[Task]]:
    """The recorded tasks that are still there, in their order and under their first ids; and all rows that are copies.

    So their evaluations stay comparable, and a copy that was added is not trained on.
    """
    content = _CONTENTS[record["by"]]
    found: dict[str, dict[str, Task]] = {digest: {} for _, digest in record["tasks"]}
    for task in tasks:
        digest = digest_of(content(task))
        if digest in found:
            found[digest][task.id] = task
    copies = [task for same in found.values() for task in same.values()]
    held_out = []
    for first_id, digest in record["tasks"]:
        if found[digest]:
            task = found[digest].pop(first_id if first_id in found[digest] else next(iter(found[digest])))
            held_out.append(dataclasses.replace(task, id=first_id))
    return held_out, copies


def _with_copies[T](ranked: Sequence[T], count: int, content: Callable[[T], str]) -> list[T]:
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


def _without(tasks: Sequence[Task], ids: Collection[str]) -> list[Task]:
    return [task for task in tasks if task.id not in ids]
