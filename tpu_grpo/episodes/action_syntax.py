"""Reading one action, as a JSON object, a call or XML. Python's parser only builds a tree, so nothing is evaluated."""

import ast
import json
import keyword
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from tpu_grpo.protocols import Fields

NAME = r"[A-Za-z_][\w.-]*+"
"""The pattern of an action's name."""

_ARGUMENT_KEYS = ("arguments", "args", "parameters", "params", "action_input", "input")
_ENVELOPES = ("function", "function_call", "tool", "tool_use", "tool_call", "action")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
# An apostrophe inside a word opens no string. One that is never closed runs to the end.
_STRING = "|".join(
    rf"{lead}{quote}(?:(?!{quote})[^\\]|\\.?)*+(?:{quote}|\Z)"
    for lead, mark in (("", '"'), (r"(?<!\w)[rRuU]?", "'"))
    for quote in (mark * 3, mark)
)
_PIECE = re.compile(_STRING + r"|[()\[\]{}]", re.DOTALL)
_RESERVED = re.compile(rf"{_STRING}|\b({'|'.join(keyword.kwlist)})\b", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_ESCAPED = "_reserved_"
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Action:
    """What a reply asks its environment to do. A parsed name is in lower case, and its arguments fit JSON."""

    name: str
    arguments: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class Function:
    """A call in Qwen's XML form: its name, its parameters as they are written, and the index just past it."""

    name: str
    parameters: dict[str, str]
    end: int


def closing(text: str, opening: int) -> int | None:
    """The index just past the bracket that closes the one at `opening`."""
    depth = 0
    for piece in _PIECE.finditer(text, opening):
        if piece[0] in "([{":
            depth += 1
        elif piece[0] in ")]}":
            depth -= 1
        if not depth:
            return piece.end()
        if depth > 100:
            break
    return None


def read_json(source: str) -> Any:
    """None if it is unreadable."""
    try:
        try:
            value = json.loads(source, strict=False)
        except ValueError:  # models often write Python's quotes, or a trailing comma
            value = _value(_tree(source))
        return _plain(value)
    except _UNREADABLE:
        return None


def read_object(source: str) -> Action | None:
    """The action in a JSON object such as `{"type": "click", "x": 3}`, or None if it holds none."""
    return _from_object(read_json(source))


def read_call(source: str) -> Action | None:
    """The action in a call such as `CLICK(x=3)`, or None unless every argument is a plain value."""
    name, _, rest = source.partition("(")
    try:
        call = _tree(f"call({rest}")
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        pairs: list[tuple[str, Any]] = []
        if call.args:
            pairs.append(("args", [_value(node) for node in call.args]))
        pairs += [((each.arg or "").removeprefix(_ESCAPED), _value(each.value)) for each in call.keywords]
        arguments = _plain(dict(pairs))
    except _UNREADABLE:
        return None
    if len(arguments) != len(pairs) or "" in arguments:  # a name given twice, or **, would lose a value
        return None
    return Action(name.strip().lower(), arguments)


def read_function(text: str, start: int) -> Function | None:
    """The `<function=NAME><parameter=KEY>value</parameter></function>` at `start`, or None unless it is whole."""
    opening = _FUNCTION.match(text, start)
    if opening is None:
        return None
    parameters: dict[str, str] = {}
    position = opening.end()
    while True:
        end = _FUNCTION_END.match(text, position)
        if end:
            return Function(opening[1], parameters, end.end())
        parameter = _PARAMETER.match(text, position)
        # A name given twice would lose a value, and so would a parameter that runs on into the next.
        if parameter is None or parameter[1] in parameters or "\n<parameter=" in parameter[2]:
            return None
        parameters[parameter[1]] = parameter[2]
        position = parameter.end()


def parameter_value(written: str) -> Any:
    """An XML parameter's value: a number, a constant, a list or an object if it reads as one, or else the text."""
    if written.strip().lower() in _CONSTANTS:  # templates write Python's True and None
        return _CONSTANTS[written.strip().lower()]
    try:
        value = _plain(json.loads(written, strict=False))
    except _UNREADABLE:
        return written
    return written if isinstance(value, str) else value


def _from_object(value: Any) -> Action | None:
    if not isinstance(value, dict):
        return None
    for wrapper in ("function", "action"):
        inner = _from_object(value.get(wrapper))
        if inner is not None:
            return inner
    if value.get("type") in _ENVELOPES and "name" in value:
        value = {key: item for key, item in value.items() if key not in ("type", "id")}
    if "name" in value and "arguments" in value:
        value = {key: item for key, item in value.items() if key != "id"} | {"arguments": value["arguments"] or {}}
    keys = ("name", "action", "type") if "arguments" in value else ("action", "type", "name")
    key = next((key for key in keys if isinstance(value.get(key), str) and value[key].strip()), None)
    if key is None:
        return None
    name = value[key].strip()
    rest = {other: item for other, item in value.items() if other != key}
    if "(" in name:
        return read_call(name)
    return Action(name.lower(), _unnested(rest))


def _unnested(fields: Fields) -> Fields:
    """Lifts the arguments out of a key such as `args`, unless they contradict the fields beside it."""
    nested = next((key for key in _ARGUMENT_KEYS if key in fields), None)
    if nested is None:
        return fields
    given = fields[nested]
    if nested == "arguments" and isinstance(given, str):  # OpenAI's tool calls encode their arguments twice
        given = read_json(given)
    if not isinstance(given, dict):
        return fields
    beside = {key: item for key, item in fields.items() if key != nested}
    if any(key in beside and beside[key] != item for key, item in given.items()):
        return fields
    return beside | given


def _tree(source: str) -> ast.expr:
    """Python's syntax forbids two things that models write: a line break in quotes, and DRAG(from=1)."""

    def mend(piece: re.Match[str]) -> str:
        if piece[1]:
            return _ESCAPED + piece[1]
        return piece[0] if piece[0].endswith(("'''", '"""')) else piece[0].replace("\n", "\\n").replace("\r", "\\r")

    source = _RESERVED.sub(mend, source)
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # such as "C:\data"
        return ast.parse(source, mode="eval").body


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(id=word):  # direction=down
            word = word.removeprefix(_ESCAPED)
            return _CONSTANTS.get(word.lower(), word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_value(key): _value(item) for key, item in zip(keys, values, strict=True)}
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("An argument must be a plain value.")


def _plain(value: object) -> Any:
    """Refuses what JSON cannot hold: bytes, complex numbers, infinity, half a character."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value
