"""Finding the action in a model's text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tpu_grpo.episodes.action_syntax import (
    NAME,
    Action,
    closing,
    parameter_value,
    read_call,
    read_function,
    read_json,
    read_object,
)
from tpu_grpo.tasks.thinking import CLOSING, OPENING, TAG

_MARK = re.compile(
    rf"""
    (?P<tag> <tool_call> | <action> )
    | (?P<line_label> ^[ *\#>-]* (?i:action) [ *]* : )
    | (?P<label> (?<=[\s>]) Action: | (?<=[.!?][ ]) (?i:action): )
    | (?P<think> {TAG.pattern} )
    | (?P<function> <function= )
    | (?P<object> \{{ \s* ["'] )
    | (?P<call> (?<![\w.-]) {NAME} \( )
    """,
    re.MULTILINE | re.VERBOSE,
)
_LABELLED_CALL = re.compile(rf"[ \t*`]*(?P<call>{NAME}[ \t]*\()")
_LABELLED_NAME = re.compile(rf"(?:[ \t*`]*|\s+)({NAME})[ \t*`.\r]*(?:</action>|$)", re.MULTILINE)
_INPUT = re.compile(r"\s*(?:\**(?i:action[ _]input)[ *]*:[ \t*]*(?=\S)|(?=\{|```))(?:\s*```\w*\s*)?")
_NEXT_LABEL = re.compile(rf"\n(?=[ *]*(?i:action)[ *]*:)|{CLOSING.pattern}|\Z")
_MAX_MARKS = 2000  # each may read to the end of the text

# Which of several actions counts, best first.
_TAG, _LINE_LABEL, _LABEL, _UNLABELLED, _DOUBTFUL = range(5)
_LABELS = {"tag": _TAG, "line_label": _LINE_LABEL, "label": _LABEL}
_SURE_CALL = re.compile(r"[A-Z_]{2,}\(|[^(]{2,}\(.*=")


class _Found(NamedTuple):
    rank: int
    action: Action | None  # None: a broken one


def parse_action(text: str) -> Action:
    """The action in a reply, as JSON, a call or XML. Raises ValueError if there is none. Nothing is evaluated.

    Thinking is passed over. The first action in `<tool_call>` or `<action>` wins, or else the first
    after `Action:`, or else the last one. Positional arguments are listed under `args`.
    """
    found: list[_Found] = []
    thinking = False
    for each in _scan(text):
        if isinstance(each, str):
            thinking = bool(OPENING.match(each))
            if not thinking:  # all before a closing tag was reasoning, even with no opening one
                found = []
        elif not thinking:
            found.append(each)
    rank = min((each.rank for each in found), default=_DOUBTFUL)
    best = [each.action for each in found if each.rank == rank]
    if best:
        action = best[0] if rank <= _LABEL else best[-1]
        if action is not None:
            return action
    raise ValueError('No action found. Write one as {"type": "name", "key": "value"} or as Action: NAME(key="value").')


def _scan(text: str) -> Iterator[_Found | str]:
    """Actions and think tags, in order. What is inside an action's brackets is neither."""
    position, label = 0, None
    for _ in range(_MAX_MARKS):
        if label is not None:
            bare = _LABELLED_NAME.match(text, position)
            if bare:
                action, position = _with_input(bare[1].lower().rstrip("."), text, bare.end())
                yield _Found(label, action)
                label = None
        mark = None if label is None else _LABELLED_CALL.match(text, position)
        if mark is None:
            mark = _MARK.search(text, position)
        if not mark:
            break
        kind, position = str(mark.lastgroup), mark.end()
        if kind == "think":
            yield mark[0]
            label = None
        elif kind in _LABELS:
            label = _LABELS[kind]
        elif kind == "function":
            function = read_function(text, mark.start())
            if function:
                arguments = {key: parameter_value(written) for key, written in function.parameters.items()}
                yield _Found(_UNLABELLED if label is None else label, Action(function.name.lower(), arguments))
                position, label = function.end, None
            elif label is not None:
                yield _Found(label, None)
                label = None
        else:
            start = mark.start(kind)
            end = closing(text, start if kind == "object" else position - 1)
            read = read_object if kind == "object" else read_call
            action = read(text[start:end]) if end else None
            if label is not None:
                yield _Found(label, action)
            elif action and end:
                rank = _UNLABELLED if kind == "object" else _call_rank(text, start, end)
                if rank is not None:
                    yield _Found(rank, action)
            # A bracket in prose hides nothing, but a broken action hides what is inside it.
            if action or label is not None or kind == "object" or mark[kind].isupper():
                position = end or next(_NEXT_LABEL.finditer(text, position)).start()
            label = None
    if label in (_TAG, _LINE_LABEL):
        yield _Found(_DOUBTFUL, None)


def _with_input(name: str, text: str, position: int) -> tuple[Action | None, int]:
    """ReAct writes a name's arguments on the next line, after `Action Input:`."""
    lead = _INPUT.match(text, position)
    if lead is None:
        return Action(name), position
    start = lead.end()
    if not text.startswith("{", start):
        line = text[start:].partition("\n")[0]
        return Action(name, {"input": line.strip()}), start + len(line)
    end = closing(text, start) or len(text)
    arguments = read_json(text[start:end])
    return (Action(name, arguments) if isinstance(arguments, dict) else None), end


def _call_rank(text: str, start: int, end: int) -> int | None:
    """Among other words, f(3) is more often mathematics than an action. CLICK(3) and click(x=3) are actions."""
    line_start = text.rfind("\n", 0, start) + 1
    around = text[line_start:start] + text[end:].partition("\n")[0]
    alone = not re.search(r"\w", around)
    sure = _SURE_CALL.match(text, start, end)
    if alone and sure:
        return _UNLABELLED
    return _DOUBTFUL if alone or sure else None
