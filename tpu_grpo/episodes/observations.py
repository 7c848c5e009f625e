"""From what an environment returns to the messages that the model sees, and the numbers that are logged."""

import json
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

from tpu_grpo.episodes.session import EpisodeFailed
from tpu_grpo.records import Message
from tpu_grpo.tasks.rows import ROLES

_TEXT_KEYS = ("prompts", "question")  # where Tunix's agents look for an observation's text
_MESSAGE_KEYS = {"role", "content", "name", "tool_call_id", "tool_calls"}


def to_messages(observation: Any, columns: Collection[str]) -> list[Message]:
    """Copies of its messages, if it is one or a list of them. Anything else becomes one user message."""
    items = observation if isinstance(observation, list) else [observation]
    if items and all(map(is_message, items)) and items[-1]["role"] != "assistant":
        return [dict(item) for item in items]
    return [{"role": "user", "content": _text(observation, columns)}]


def with_opening(own: list[Message], opening: list[Message]) -> list[Message]:
    """The task's `own` messages with the first observation's. It neither repeats nor loses the task's question."""
    if opening[0]["role"] == "system":
        own, opening = [opening[0], *(message for message in own if message["role"] != "system")], opening[1:]
    question = own[-1]["content"]
    if len(opening) > 1 and any(each["role"] == "user" and _holds(each["content"], question) for each in opening):
        return [*(message for message in own if message["role"] == "system"), *opening]
    if opening and opening[0]["role"] == "user":
        return [*_with_text(own, opening[0]["content"]), *opening[1:]]
    return [*own, *opening]


def measures(info: object) -> dict[str, float]:
    """The finite numbers of an `info`, by the names of their metrics. True counts as 1."""
    found = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if getattr(value, "shape", None) == ():  # a scalar of NumPy, JAX or PyTorch
            value = value.item()
        if isinstance(name, str) and isinstance(value, int | float) and abs(value) <= sys.float_info.max:
            found[f"environment/{name}"] = float(value)
    return found


def is_message(item: object) -> TypeGuard[Message]:
    """Whether it is a chat message, and not a record that only happens to have a `role`."""
    if not isinstance(item, Mapping) or not item.keys() <= _MESSAGE_KEYS:
        return False
    return isinstance(item.get("content"), str) and isinstance(item.get("role"), str) and item["role"] in ROLES


def _text(observation: object, columns: Collection[str] = ()) -> str:
    """Beside a dict's text, the task's own `columns` stay hidden: Tunix's environments show the answer there."""
    if isinstance(observation, Mapping):
        key = next((key for key in _TEXT_KEYS if key in observation), None)
        if key:
            rest = {name: value for name, value in observation.items() if name != key and name not in columns}
            return "\n\n".join(filter(None, [_text(observation[key]), _text(rest)]))
        observation = observation or None
    if observation is None or isinstance(observation, str):
        return observation or ""
    return json.dumps(observation, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", 3) < 3:
        return value.tolist()
    raise EpisodeFailed(f"its observation holds a {type(value).__name__}; images and objects are not supported")


def _with_text(messages: list[Message], opening: str) -> list[Message]:
    last = messages[-1]
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": opening}] if opening else messages
    if opening and not _holds(opening, last["content"]):
        opening = f"{last['content']}\n\n{opening}"
    return [*messages[:-1], last | {"content": opening or last["content"]}]


def _holds(text: str, question: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(question)}(?!\w)", text) is not None
