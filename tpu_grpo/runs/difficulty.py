"""groups.jsonl, and what it shows: the tasks that are always or never solved, and what they cost. No JAX."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tpu_grpo.protocols import Fields
from tpu_grpo.records import ENVIRONMENT, Group

_COLUMNS = ("source", "task_id", "tokens", "worst", "best", "full_marks")
_ROUNDING = 1e-9


def groups_line(step: int, groups: Sequence[Group], marks: Mapping[str, Mapping[str, float]]) -> Fields:
    """`marks` are each source's. `full_marks` leaves out the environment, which may turn out never to pay.

    A group with an unscored sample has no `worst`, and one with no other has no `best`.
    """
    line: Fields = {key: [] for key in _COLUMNS}
    for group in groups:
        rewards = [each.reward for each in group.episodes if each.reward is not None]
        scorers = {name for each in group.episodes for name, value in each.reward_parts.items() if value is not None}
        line["source"].append(group.source)
        line["task_id"].append(group.task.id)
        line["tokens"].append(sum(each.num_sampled for each in group.episodes))
        line["worst"].append(min(rewards) if len(rewards) == len(group.episodes) else None)
        line["best"].append(max(rewards, default=None))
        counted = scorers - {ENVIRONMENT}
        line["full_marks"].append(sum(mark for name, mark in marks[group.source].items() if name in counted))
    return {"step": step} | line


@dataclass(slots=True)
class TaskRecord:
    """How one task has fared over all its draws."""

    source: str
    id: str
    draws: int = 0
    tokens: int = 0
    always_solved: bool = True
    never_solved: bool = True


def task_records(
    lines: Iterable[Fields], since: Mapping[str, int], pass_reward: float | None, paying: Collection[str]
) -> list[TaskRecord]:
    """Of the steps after each source's `since`, as its ids may mean other tasks before that.

    A sample is solved at `pass_reward`, or else at full marks, with 1 for the environment in the `paying` sources.
    """
    records: dict[tuple[str, str], TaskRecord] = {}
    for line in lines:
        columns = (line[key] for key in _COLUMNS)
        for source, task_id, tokens, worst, best, full_marks in zip(*columns, strict=True):
            if line["step"] <= since.get(source, 0):
                continue
            least = (full_marks + (source in paying) or 1.0) if pass_reward is None else pass_reward
            record = records.get((source, task_id)) or records.setdefault(
                (source, task_id), TaskRecord(source, task_id)
            )
            record.draws += 1
            record.tokens += tokens
            record.always_solved &= worst is not None and worst >= least - _ROUNDING
            record.never_solved &= best is None or best < least - _ROUNDING
    return list(records.values())
