"""Finding a reward function, and working out which keyword arguments it takes."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_grpo.errors import InputError
from tpu_grpo.rewards.builtin import exact_match, math_answer, regex_format
from tpu_grpo.system.user_code import load_callable
from tpu_grpo.tasks.rows import column_key

_BUILT_IN: dict[str, Any] = {each.__name__: each for each in (math_answer, exact_match, regex_format)}
SAMPLE_INPUTS = ("prompts", "completions")


@dataclass(frozen=True, slots=True)
class RewardFunction:
    """A reward function, its weight in the total, and the constant keyword arguments that it is given."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    args: Mapping[str, Any] = field(default_factory=dict)

    def bind(self, columns: Collection[str]) -> dict[str, str]:
        """Map each keyword that the function is given to the column, or sample input, that fills it."""
        bound, (_, takes_all) = self.named(columns), _parameters(self.function)
        used = {*bound.values(), *self.args}
        return bound | {name: name for name in [*SAMPLE_INPUTS, *columns] if takes_all and name not in used}

    def named(self, columns: Collection[str]) -> dict[str, str]:
        """The same, for the parameters that it names."""
        available = [*SAMPLE_INPUTS, *columns]
        by_key = {column_key(name): name for name in reversed(available)}
        bound = {}
        for name, parameter in _parameters(self.function)[0].items():
            if name in self.args:
                continue
            source = name if name in available else by_key.get(column_key(name))
            if source:
                bound[name] = source
            elif parameter.default is parameter.empty:
                raise InputError(
                    f"Reward {self.name!r} needs {name!r}, but the data has no such column. It can be given: "
                    f"{', '.join(available)}. Rename the parameter or the column, or set it in `args`."
                )
        return bound


def load_reward(
    spec: str, weight: float = 1.0, args: Mapping[str, Any] | None = None, name: str | None = None
) -> RewardFunction:
    """Load a built-in by its name, or a function given as `file.py:function` or `module:function`."""
    function = load_callable(spec, "Reward", _BUILT_IN)
    reward = RewardFunction(name or spec.rpartition(":")[2], function, weight, dict(args or {}))
    if not math.isfinite(weight):
        raise InputError(f"Reward {reward.name!r} has the weight {weight}. Give it a finite number.")
    named, takes_all = _parameters(function)
    for key, parameter in named.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(f"Reward {spec!r} takes {key!r} by position only. Make it take keywords.")
    # The built-ins ignore the columns that they collect, so a misspelt argument would vanish there.
    if function in _BUILT_IN.values():
        takes_all = False
    for key in reward.args:
        if key in SAMPLE_INPUTS or not (takes_all or key in named):
            options = ", ".join(each for each in named if each not in SAMPLE_INPUTS) or "none"
            raise InputError(f"Reward {spec!r} cannot be given {key!r} in `args`. It takes: {options}.")
    if spec == "regex_format":
        _check_pattern(reward.args.get("pattern"))
    return reward


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether there is a `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise InputError(f"Cannot read the parameters of {function!r}. Wrap it in a function.") from error
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return named, any(each.kind is each.VAR_KEYWORD for each in parameters)


def _check_pattern(pattern: Any) -> None:
    if not isinstance(pattern, str) or not pattern:
        raise InputError("regex_format needs a pattern, as text. Add `args: {pattern: '...'}` to the reward.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"regex_format: {pattern!r} is not a valid pattern ({error}). Correct it.") from error
