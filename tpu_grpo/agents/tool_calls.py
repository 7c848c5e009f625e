"""Tool calls in a model's text, in the two forms that Qwen's and Llama's chat templates teach."""

import json
import re
from typing import Any

from tpu_grpo.records import Message

_OPENING = re.compile(r"<tool_call>\s*")
_CLOSING = re.compile(r"\s*(</tool_call>|\Z)")
_DECODER = json.JSONDecoder(strict=False)


class ToolCalls:
    """One episode's calls. It remembers their text, which a template would space and order in its own way."""

    def __init__(self) -> None:
        self._count = 0
        self._texts: dict[str, str] = {}

    def message(self, text: str) -> Message:
        """The reply as the client gets it. Text that is no well-formed call stays content."""
        content, calls = _split(text)
        if not calls:
            return {"role": "assistant", "content": text}
        # Numbered, not random, since a template may show the model these ids.
        named = [{"id": f"call_{self._count + i}", "type": "function", "function": f} for i, f in enumerate(calls)]
        self._count += len(calls)
        self._texts[_identity(content, named)] = text
        listed = [call | {"function": f | {"arguments": _encoded(f)}} for call, f in zip(named, calls, strict=True)]
        return {"role": "assistant", "content": content or None, "tool_calls": listed}

    def as_sampled(self, message: Message) -> Message:
        """A message that the client sent back unchanged becomes the model's own text, so that its ids continue."""
        if "tool_calls" not in message:
            return message
        text = self._texts.get(_identity(message["content"], message["tool_calls"]))
        return {"role": "assistant", "content": text} if text else message


def _identity(content: str, calls: list[dict[str, Any]]) -> str:
    return json.dumps([content.strip(), calls], sort_keys=True)


def _encoded(function: dict[str, Any]) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False)


def _split(text: str) -> tuple[str, list[dict[str, Any]]]:
    reasoning, mark, answer = text.rpartition("</think>")
    bare = answer.strip().removeprefix("<|python_tag|>")
    found = _call_at(bare, 0)
    if found and found[1] == len(bare):
        return reasoning + mark, [found[0]]
    content, calls, position = reasoning + mark, [], 0
    while opening := _OPENING.search(answer, position):
        found = _call_at(answer, opening.end())
        closing = _CLOSING.match(answer, found[1]) if found else None
        if found and closing:
            calls.append(found[0])
            content += answer[position : opening.start()]
            position = closing.end()
        else:
            content += answer[position : opening.end()]
            position = opening.end()
    return (content + answer[position:]).strip(), calls


def _call_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    try:
        value, end = _DECODER.raw_decode(text, start)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # or the client could not send it back
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    # Outside a tag, {"name": "Ada"} is an answer and no call.
    default: dict[str, Any] | None = {} if start > 0 else None
    arguments = value.get("arguments", value.get("parameters", default))
    if not isinstance(arguments, dict):
        return None
    return {"name": value["name"], "arguments": arguments}, end
