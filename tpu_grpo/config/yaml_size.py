"""Measures a YAML text as it will be once its aliases are expanded, without building it."""

from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from tpu_grpo.config.limits import MAX_DEPTH, TOO_DEEP

MAX_BYTES = 4 << 20
_MAX_VALUES = 200_000
_CHARACTERS_A_VALUE = 100  # so that aliases cannot multiply a long text either


@dataclass
class _Open:
    """A list or mapping whose end has not come yet."""

    anchor: str | None
    values_before: int
    depth: int = 1


def check_size(events: Iterable[yaml.Event]) -> None:
    """Raises a YAML error at the event that makes the document too large, too deep or endless."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the depth that each stands for
    stack: list[_Open] = []
    total = 0
    for event in events:
        values, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event.anchor, total))
            values = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            depth = ended.depth
            anchors[ended.anchor] = total - ended.values_before, depth
        elif isinstance(event, yaml.ScalarEvent):
            values = 1 + len(event.value) // _CHARACTERS_A_VALUE
            anchors[event.anchor] = values, 0
        elif isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in stack):
                raise _refusal(event, f"the alias *{event.anchor} is inside the value that it names")
            values, depth = anchors.get(event.anchor, (0, 0))  # the loader reports an unknown one
        total += values
        if total > _MAX_VALUES:
            raise _refusal(event, f"with its aliases expanded, it holds more than the limit of {_MAX_VALUES:,} values")
        if len(stack) + depth > MAX_DEPTH:
            raise _refusal(event, TOO_DEEP)
        if stack:
            stack[-1].depth = max(stack[-1].depth, depth + 1)


def _refusal(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
