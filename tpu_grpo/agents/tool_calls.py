"""Tool calls in a model's text, in the forms that Qwen's and Llama's chat templates teach."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tpu_grpo.episodes.action_syntax import parameter_value, read_function
from tpu_grpo.records import Message

type Call = dict[str, Any]
"""A function's `name`, and its `arguments` as a dict."""

_MARK = re.compile(r"<tool_call>|</?think>")
_SEPARATOR = re.compile(r"(?:[\s;,]|<\|python_tag\|>)*+")
_CLOSING = re.compile(r"</tool_call>|\Z")
_DECODER = json.JSONDecoder(strict=False)


class ToolCalls:
    """One episode's calls. It remembers their text, which a template would space and order in its own way."""

    def __init__(self) -> None:
        self._count = 0
        self._texts: dict[str, str] = {}

    def message(self, text: str, tools: Sequence[Any] = (), thinking: bool = False) -> Message:
        """The reply as the client gets it. Text that is no well-formed call stays content.

        `thinking` says that the prompt has opened a `<think>`.
        """
        content, calls = _split(text, tools, thinking)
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


def _encoded(function: Call) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False)


def _split(text: str, tools: Sequence[Any], thinking: bool) -> tuple[str, list[Call]]:
    """The content and the calls, read from left to right, so that a tag within a call's arguments is no tag."""
    content, position, answer_starts = "", 0, not thinking
    calls: list[Call] = []
    while True:
        if answer_starts:  # calls without a tag must be the whole answer
            bare, end = _calls_at(text, position, tools, tagged=False)
            if bare and end == len(text):
                return content.strip(), bare
        mark = _MARK.search(text, position)
        if mark is None:
            return (content + text[position:]).strip(), calls
        answer_starts = mark[0] == "</think>"
        if mark[0] == "<tool_call>":
            found, end = _calls_at(text, mark.end(), tools, tagged=True)
            closing = _CLOSING.match(text, end)
            if found and closing and not thinking:
                calls += found
                content += text[position : mark.start()]
                position = closing.end()
            else:
                content += text[position:end]
                position = end
        elif mark[0] == "<think>":
            content += text[position : mark.end()]
            position, thinking = mark.end(), True
        else:  # all before a closing tag was reasoning, even with no opening one
            content, calls = text[: mark.end()], []
            position, thinking = mark.end(), False


def _calls_at(text: str, position: int, tools: Sequence[Any], tagged: bool) -> tuple[list[Call], int]:
    """The calls that follow one another from here, and where the next thing starts."""
    calls: list[Call] = []
    while True:
        separator = _SEPARATOR.match(text, position)
        position = separator.end() if separator else position
        found = _function_at(text, position, tools) or _json_at(text, position, tagged)
        if found is None:
            return calls, position
        calls += found[0]
        position = found[1]


def _json_at(text: str, start: int, tagged: bool) -> tuple[list[Call], int] | None:
    """One call, or a list of them."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        calls = [_call(each, tagged) for each in (value if isinstance(value, list) else [value])]
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # or the client could not send it back
    except (ValueError, RecursionError):
        return None
    return calls, end


def _call(value: Any, tagged: bool) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("A call has a name.")
    arguments = value.get("arguments", value.get("parameters"))
    if tagged and arguments in (None, ""):  # outside a tag, {"name": "Ada"} is an answer and no call
        arguments = {}
    if isinstance(arguments, str):  # as OpenAI's own replies encode them
        arguments = _DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("A call's arguments are an object.")
    return {"name": value["name"], "arguments": arguments}


def _function_at(text: str, start: int, tools: Sequence[Any]) -> tuple[list[Call], int] | None:
    """The XML form writes 7 and "7" alike, so the tool's schema tells them apart."""
    function = read_function(text, start)
    if function is None:
        return None
    arguments = {}
    for key, written in function.parameters.items():
        types = _types(_schema(tools, function.name, key))
        value = parameter_value(written)
        is_null = value is None and "null" in types
        arguments[key] = written if "string" in types and not is_null else value
    return [{"name": function.name, "arguments": arguments}], function.end


def _schema(tools: Sequence[Any], name: str, parameter: str) -> Any:
    for tool in tools:
        match tool:
            case {"function": {"name": found, "parameters": {"properties": dict(properties)}}} if found == name:
                return properties.get(parameter)
    return None


def _types(schema: Any) -> list[Any]:
    match schema:
        case {"type": list(names)}:
            return names
        case {"type": name}:
            return [name]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [name for option in options for name in _types(option)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []
