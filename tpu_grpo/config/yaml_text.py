"""The YAML that configs are written in. It refuses what YAML would quietly read as something else."""

import io
import json
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from tpu_grpo.config.decoding import text_lines
from tpu_grpo.config.limits import MAX_DEPTH, TOO_DEEP
from tpu_grpo.errors import InputError

MAX_BYTES = 4 << 20
_MAX_VALUES = 200_000
_CHARACTERS_A_VALUE = 100  # so that aliases cannot multiply a long text either
# In double quotes these start with a control character: \boxed, \frac, \text, and a regex's \b.
_FALSE_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:[abfv]|e[a-z]|t(?:ext|imes|heta|frac)|right)[a-z]*)")
_FLOAT = re.compile(r"^[-+]?(?:(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+|\.\d+)$")


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: 007, 1:30 and dates stay text, and a repeated key is an error."""

    # By hand, because ruamel.yaml reads 007 as 7, and either `no` as text or the key `n` as false.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key cannot be a list or a mapping", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.value == "task_ids":  # 1.10 is not 1.1
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    item.tag = item.tag.replace(":float", ":str")
            if key.value == "lora" and value.value == "":
                raise yaml.MarkedYAMLError(problem="lora needs a rank, or null", problem_mark=key.start_mark)
            if node.flow_style and not key.style and ":" in key.value and value.value == "":
                raise yaml.MarkedYAMLError(problem="put a space after the colon", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        token = super().scan_flow_scalar(style)
        typed = self.buffer[token.start_mark.pointer : token.end_mark.pointer]
        found = _FALSE_ESCAPE.search(typed)
        if style == '"' and found:
            problem = f"in double quotes {found[1]} starts with a control character, so use single quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        if self.get_mark().line == token.end_mark.line and self.prefix(2) == "##":
            problem = "# starts a comment, so put this text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.end_mark)
        return token


def _integer(_: yaml.SafeLoader, node: Any) -> int | str:
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9]\d*)", node.value) else node.value


class _Dumper(yaml.SafeDumper):
    """Writes control characters by number, as in \\x08, which the loader accepts."""

    ESCAPE_REPLACEMENTS: ClassVar[dict[str, str]] = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(content: bytes | str, source: str) -> Any:
    """The values in a YAML text. `source` names it in errors."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB for YAML.")
    text = content if isinstance(content, str) else "".join(text_lines(io.BytesIO(content), source))
    try:
        _check_size(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        message = f"{source}{line} is not valid YAML: {error.problem}."
        if "\N{NO-BREAK SPACE}" in text:
            message += " It holds a no-break space, which YAML does not count as a space."
        if "${env:" in text:
            message += " Inside { } or [ ], put '${env:NAME}' in quotes."
        raise InputError(message) from None
    except yaml.YAMLError as error:
        raise InputError(f"{source} holds a control character; remove it. {str(error).splitlines()[0]}") from None
    except (ValueError, LookupError, TypeError) as error:  # PyYAML converts `!!float x`, or 5,000 digits, unchecked
        raise InputError(f"{source} is not valid YAML: a value does not suit its type ({error!s:.100}).") from None


def dump_yaml(values: object) -> str:
    """YAML that `parse_yaml` reads back as the same values."""
    # PyYAML writes Unicode's own line breaks in a way that it reads back as spaces, unless it escapes them.
    breaks = re.search("[\x85\u2028\u2029]", json.dumps(values, ensure_ascii=False, default=str))
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=not breaks)


@dataclass
class _Open:
    """A list or mapping whose end has not come yet."""

    anchor: str | None
    values_before: int
    depth: int = 1


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Raises a YAML error at the event that makes the document too large, too deep or endless, aliases expanded."""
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
