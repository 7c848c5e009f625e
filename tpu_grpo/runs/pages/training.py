"""The report's parts on training: some groups of samples, and the tasks that are always or never solved."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from tpu_grpo.protocols import Fields
from tpu_grpo.records import ENVIRONMENT
from tpu_grpo.runs.difficulty import TaskRecord, task_records
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.metrics import of_source
from tpu_grpo.runs.pages.page import LoggedRun, evenly, fitting, part

_STEPS = 24
_GROUPS_OF_A_SOURCE = 4  # in one step
_LISTED_TASKS = 20


@dataclass(frozen=True)
class Kind:
    """The tasks that are always solved, or those that never are. The costliest are `listed`."""

    title: str
    count: int
    tokens: int
    listed: list[TaskRecord]


class Training:
    """What groups.jsonl and samples.jsonl show. Each is read once, and little of it is kept."""

    def __init__(self, folder: RunFolder, run: LoggedRun) -> None:
        self.since = {change["source"]: change["step"] for change in folder.data_changes()}
        records = task_records(folder.groups.read(), self.since, run.config.eval.pass_reward, _paying_sources(run))
        self.num_tasks, self.tokens = len(records), sum(record.tokens for record in records)
        self.kinds = [
            _kind("Always solved", [record for record in records if record.always_solved]),
            _kind("Never solved", [record for record in records if record.never_solved]),
        ]
        self.prompts: dict[tuple[str, str], object] = {}
        """The last message of each listed task that was logged, by its source and id."""
        self._steps = evenly([line["step"] for line in run.metrics], _STEPS)
        self._groups: list[tuple[int, list[Fields]]] = []  # each after how many of its step and source came before
        self._read_samples(folder)

    def groups(self, budget: int) -> list[Markup]:
        """The logged groups of evenly spaced steps, newest first. If not all fit, they thin out over the whole run."""
        order = {step: rank for rank, step in enumerate(_spread(self._steps))}
        wanted = sorted(self._groups, key=lambda pair: (pair[0], order[pair[1][0]["step"]]))
        parts = (
            ((-group[0]["step"], group[0]["group"]), part("group", group, index == 0))
            for index, (_, group) in enumerate(wanted)
        )
        return [html for _, html in sorted(fitting(parts, budget).items())]

    def _read_samples(self, folder: RunFolder) -> None:
        listed = {(record.source, record.id) for kind in self.kinds for record in kind.listed}
        seen: collections.Counter[tuple[int, str]] = collections.Counter()
        for (step, _), lines in itertools.groupby(folder.samples.read(), lambda line: (line["step"], line["group"])):
            group = list(lines)
            source, task_id, prompt = group[0].get("source", ""), group[0]["task_id"], group[0]["prompt"]
            if (source, task_id) in listed and step > self.since.get(source, 0) and prompt:
                self.prompts[source, task_id] = prompt[-1].get("content")
            if step in self._steps and seen[step, source] < _GROUPS_OF_A_SOURCE:
                self._groups.append((seen[step, source], group))
                seen[step, source] += 1


def _kind(title: str, records: list[TaskRecord]) -> Kind:
    listed = sorted(records, key=lambda record: -record.tokens)[:_LISTED_TASKS]
    return Kind(title, len(records), sum(record.tokens for record in records), listed)


def _paying_sources(run: LoggedRun) -> set[str]:
    """Those whose environment or agent has paid something but 0."""
    keys = {name: of_source(name, f"rewards/{ENVIRONMENT}") for name in run.config.sources}
    return {name for name, key in keys.items() if any(line.get(key) for line in run.metrics)}


def _spread(steps: Sequence[int]) -> list[int]:
    """The last step, the first, and then ever more of those between them."""
    ever_more = (step for count in range(2, len(steps) + 2) for step in reversed(evenly(steps, count)))
    return list(dict.fromkeys(ever_more))
