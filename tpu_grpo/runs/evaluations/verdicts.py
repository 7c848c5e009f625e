"""Whether one evaluation is better than another, task by task.

An unscored sample could have earned anything. So a change counts only if it holds whatever those samples would have
earned, within the range of the rewards that were seen.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tpu_grpo.runs.earlier_releases import graded_differently
from tpu_grpo.runs.evaluations.statistics import Estimate, Evaluation, by_set, mean_interval

_FEWEST_CHANGED = 6  # A t interval overstates a few tasks that all move one way. By chance, m do so 2 times in 2^m.
_ROUNDING = 1e-9
_FALSE_ALARMS = 0.01  # the chance that some single reward is wrongly said to have got worse


def verdicts(evaluations: Iterable[Evaluation], weights: Mapping[str, float] | None = None) -> list[str]:
    """For each set that has two evaluations, on its last against its first under the same settings."""
    lines = []
    for *earlier, last in by_set(evaluations).values():
        if earlier:
            start = next((each for each in earlier if each.settings in (last.settings, last.confirms)), earlier[0])
            note = f" It starts at step {start.step}, since the tasks or settings changed."
            lines.append(verdict(start, last, weights) + ("" if start is earlier[0] else note))
    return lines


def verdict(before: Evaluation, after: Evaluation, weights: Mapping[str, float] | None = None) -> str:
    """Compares each task's mean reward with its own. `weights` serves evaluations that recorded none."""
    on = _on_set(after)
    if before.settings not in (after.settings, after.confirms) or before.task_ids != after.task_ids:
        if graded_differently(before) and not graded_differently(after):
            return (
                f"No verdict{on}: an earlier version made the first evaluation, and its rewards could not be "
                "reproduced. `tpu-grpo eval` compares afresh."
            )
        return (
            f"No verdict{on}: the evaluation's tasks or settings changed during the run. "
            "`tpu-grpo eval` compares afresh."
        )
    change = paired_change(before, after)
    if change is None:
        return f"No verdict{on}: no task was scored both times."
    worse = _worse_rewards(before, after, weights, change.sign > 0)
    word = {1: "mixed" if worse else "improved", -1: "got worse", 0: "no measurable change"}[change.sign]
    return (
        f"Verdict{on}: {word}. {worse}Held-out reward went from {change.before:.3f} at step {before.step} to "
        f"{change.after:.3f} at step {after.step}; {change}.{_unscored(before, after)}{_overlap(after)}"
    )


def verdict_between(
    name: str, evaluation: Evaluation, other_name: str, other: Evaluation, weights: Mapping[str, float] | None = None
) -> str:
    """Compares two runs, task by task."""
    match = evaluation.settings == other.settings and evaluation.task_ids == other.task_ids
    change = paired_change(evaluation, other) if match else None
    if change is None:
        return (
            f"No verdict on {other_name} against {name}{_on_set(other)}: their held-out tasks, rewards or sampling "
            "differ, or an earlier version did not record them."
        )
    worse = _worse_rewards(evaluation, other, weights, change.sign > 0)
    better = "is better only in total than" if worse else "is better than"
    word = {1: better, -1: "is worse than", 0: "does not measurably differ from"}[change.sign]
    return (
        f"Verdict{_on_set(other)}: {other_name} {word} {name}. {worse}Held-out reward is {change.after:.3f} at step "
        f"{other.step} against {change.before:.3f} at step {evaluation.step}; {change}.{_unscored(evaluation, other)}"
        f"{_overlap(other)}"
    )


@dataclass(frozen=True)
class Change:
    """How the mean rewards of the same tasks differ between two evaluations."""

    before: float
    after: float
    estimate: Estimate
    num_tasks: int
    num_changed: int
    as_counted: Estimate
    """The same with every unscored sample as the worst, which is how the tables count it."""

    @property
    def sign(self) -> int:
        """1 or -1, or 0 if the change is not measurable."""
        if self.num_changed < _FEWEST_CHANGED or self.estimate.low <= 0 <= self.estimate.high:
            return 0
        return 1 if self.estimate.low > 0 else -1

    def __str__(self) -> str:
        return (
            f"the paired change over {self.num_tasks} tasks is {self.estimate}, and {self.num_changed} of them changed"
        )


def paired_change(
    before: Evaluation, after: Evaluation, name: str | None = None, confidence: float = 0.95
) -> Change | None:
    """Of the total reward, or of the one with this name. Tasks that it scored neither time are left out.

    The interval runs from the low end with the unscored samples at their least favourable, to the high end with them
    at their most. None if no task was scored both times.
    """
    weights = after.weights or before.weights or {}
    first, second = before.samples(name), after.samples(name)
    if name is None:  # a total that lacks a reward which the other evaluation has for that task is no total
        for part in weights:
            had, has = (~np.isnan(each.samples(part)).all(axis=1) for each in (before, after))
            first[has & ~had], second[had & ~has] = np.nan, np.nan
    scored_first, scored_second = (~np.isnan(each).all(axis=1) for each in (first, second))
    if not (scored_first & scored_second).any():
        return None
    first, second = (each[scored_first | scored_second] for each in (first, second))
    seen = np.concatenate([first, second], axis=None)
    lowest, highest = min(np.nanmin(seen), 0), max(np.nanmax(seen), after.pass_reward if name is None else 1)

    def means(samples: np.ndarray, unscored: float) -> np.ndarray:
        return np.nan_to_num(samples, nan=unscored).mean(axis=1)

    differences = means(second, lowest) - means(first, lowest)
    low = mean_interval(means(second, lowest) - means(first, highest), confidence).low
    high = mean_interval(means(second, highest) - means(first, lowest), confidence).high
    return Change(
        float(means(first, lowest).mean()),
        float(means(second, lowest).mean()),
        Estimate(float(differences.mean()), low, high),
        len(differences),
        int(np.count_nonzero(abs(differences) > _ROUNDING)),
        mean_interval(differences, confidence),
    )


def _worse_rewards(before: Evaluation, after: Evaluation, weights: Mapping[str, float] | None, total_rose: bool) -> str:
    """A sentence for each of several rewards that has measurably moved against its weight.

    If the total rose, unscored samples must not hide such a move either.
    """
    weights = after.weights or before.weights or weights or {}
    names = [name for name in after.reward_names if name in weights]
    sentences = []
    for name in names if len(names) > 1 else ():
        change = paired_change(before, after, name, 1 - 2 * _FALSE_ALARMS / len(names))
        worse = 1 if weights[name] < 0 else -1  # a reward of weight 0 is only watched, and more is taken for better
        if change is None:
            continue
        if change.sign == worse or (total_rose and replace(change, estimate=change.as_counted).sign == worse):
            how = "got worse" if change.sign else "may have got worse"
            sentences.append(f"The reward {name!r} {how}, from {change.before:.3f} to {change.after:.3f}. ")
    return "".join(sentences)


def _on_set(evaluation: Evaluation) -> str:
    return f" on {evaluation.set}" if evaluation.set else ""


def _overlap(evaluation: Evaluation) -> str:
    if not evaluation.overlap:
        return ""
    return f" {evaluation.overlap} of the {len(evaluation.tasks)} prompts also occur in training, so this may flatter."


def _unscored(before: Evaluation, after: Evaluation) -> str:
    if not before.unscored and not after.unscored:
        return ""
    return (
        f" {before.unscored} samples were unscored at step {before.step} and {after.unscored} at step {after.step}. "
        "Tasks that were never scored are left out, and the interval allows for whatever the rest would have earned."
    )
