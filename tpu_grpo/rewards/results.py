"""Reading what a reward function returned and logged."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsFloat

from tpu_grpo.errors import InputError

_REASON = "reason"
_LONGEST_REASON = 2000


def as_reward(value: object, name: str, task_id: str) -> float | None:
    """None stands for a sample that the function `name` does not score."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(number, list) and len(number) == 1:  # A reward model's [batch, 1] output.
        number = number[0]
    if number is None:
        return None
    with contextlib.suppress(TypeError, OverflowError):  # a SymPy symbol, or 10**400
        if isinstance(number, SupportsFloat) and abs(float(number)) != math.inf:
            return None if math.isnan(number) else float(number)
    raise InputError(
        f"Reward {name!r} returned {value!r:.60} for task {task_id!r}. "
        "It must return a finite number, or None to leave the sample unscored."
    )


def is_given_by(name: str, labels: Iterable[str]) -> bool:
    """Whether this names the reward of a function with one of these labels, or another of its numbers."""
    return any(f"{name}/".startswith(f"{label}/") for label in labels)


def split_scores(results: Sequence[object]) -> tuple[list[object], dict[str, list[object]]]:
    """Of results that may be dicts, as in verl: each `score`, and the other values by key."""
    dicts = [result if isinstance(result, Mapping) else {"score": result} for result in results]
    keys = dict.fromkeys(key for each in dicts for key in each if key != "score")
    return [each["score"] for each in dicts], {str(key): [each.get(key) for each in dicts] for key in keys}


def numbers(logged: Mapping[str, Sequence[object]], count: int) -> dict[str, list[float | None]]:
    """Of the lists that have `count` values, those with a number among them. All else in them becomes None."""
    found = {name: list(map(_finite, values)) for name, values in logged.items() if len(values) == count}
    return {name: values for name, values in found.items() if any(value is not None for value in values)}


def reasons(logged: Mapping[str, Sequence[object]], count: int) -> list[str | None]:
    """What the function said of each sample under the name `reason`. A long text loses its middle."""
    given = logged.get(_REASON, ())
    return (
        [_shortened(each) if isinstance(each, str) else None for each in given]
        if len(given) == count
        else [None] * count
    )


def _shortened(text: str) -> str:
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} [...] {text[-half:]}"


def _finite(value: object) -> float | None:
    number = value.tolist() if hasattr(value, "tolist") else value
    with contextlib.suppress(OverflowError):
        if isinstance(number, int | float) and math.isfinite(number):
            return float(number)
    return None
