"""The report's part on held-out tasks: each set's table of evaluations, and one of its tasks before and after."""

import itertools
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.evaluations.store import EvaluationStore
from tpu_grpo.runs.pages.page import evenly, part

_COLUMNS = 3  # as many as a phone has room for
_MOST_REWARDS = 24
_SAMPLES = 4


def tables(evaluations: Sequence[Evaluation], best: int | None, most_rows: int) -> Markup:
    """Of one set's evaluations. Further measures get further tables, since one would be too wide."""
    steps = {each.step for each in evenly(evaluations, most_rows)} | {best}
    rows = [(each, each.estimates()) for each in evaluations if each.step in steps]
    names = list(dict.fromkeys(name for _, estimates in rows for name in estimates))
    chief = [name for name in names if "/" not in name]
    others = [name for name in names if "/" in name][:_MOST_REWARDS]
    if len(others) == 1 and all(found.get(others[0]) == found.get("reward") for _, found in rows):
        others = []  # the only reward, which is the total
    columns = [list(itertools.batched(each, _COLUMNS)) for each in (chief, others)]
    return part("evaluation_tables", rows, *columns, best, len(evaluations))


def before_and_after(store: EvaluationStore, evaluations: Sequence[Evaluation], best: int | None) -> Markup:
    """A task's replies at one set's first and last evaluation under the same settings, and at the best between them."""
    last = evaluations[-1]
    alike = [each for each in evaluations if (each.settings, each.task_ids) == (last.settings, last.task_ids)]
    stored = list(itertools.dropwhile(lambda each: not any(store.samples(each)), alike))
    if len(stored) < 2:
        return Markup()
    chosen = [each for each in stored if each.step in (stored[0].step, best, last.step)]
    index, has_changed = _typical_task(chosen)
    sides = []
    for evaluation in chosen:
        own = (sample for sample in store.samples(evaluation) if sample["group"] == index)
        shown = list(itertools.islice(own, min(_SAMPLES, len(evaluation.tasks[index]["reward"]))))
        sides += [(evaluation, shown)] if shown else []
    return part("before_and_after", sides, index, best, has_changed) if sides else Markup()


def _typical_task(evaluations: Sequence[Evaluation]) -> tuple[int, bool]:
    """Of the tasks whose reward changed, if any did, the one whose course is most like their mean, and whether any did.

    The one that gained most would flatter the run.
    """
    first, *later = (np.nan_to_num(each.samples()).mean(axis=1) for each in evaluations)
    changes = np.stack(later, axis=1) - first[:, None]
    changed = np.flatnonzero(changes.any(axis=1))
    if not len(changed):
        return 0, False
    distances = abs(changes[changed] - changes[changed].mean(axis=0)).sum(axis=1)
    return int(changed[distances.argmin()]), True
