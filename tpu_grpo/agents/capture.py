"""The exact token ids and logprobs in an OpenAI-style reply. Anything doubtful is an error, never a guess."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_ID_IN_TEXT = re.compile(r"token_id:([0-9]{1,10})")
_NO_LOGPROB = -9999.0
"""What vLLM and OpenAI send in the place of a logprob that they lack."""
_CURE = (
    'Send "return_token_ids": true and "logprobs": true (a number, to /v1/completions) in the request, '
    "or start vLLM with --return-tokens-as-token-ids and ask for logprobs."
)


class CaptureError(ValueError):
    """A reply does not say exactly which tokens were sampled."""


@dataclass(frozen=True, slots=True)
class Capture:
    """One choice. `prompt_token_ids` is None unless the request had `return_token_ids`."""

    token_ids: list[int]
    logprobs: list[float]
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


def capture_tokens(reply: Mapping[str, Any]) -> list[Capture]:
    """One record for each choice of a chat or completions reply, in the order of their indices."""
    choices: dict[int, _Choice] = {}
    for index, choice in _choices(reply, "The reply"):
        if index in choices:
            raise CaptureError(f"The reply has two choices with the index {index}. Pass it as the server sent it.")
        choices[index] = _Choice()
        choices[index].add(choice, f"Choice {index}")
    return _captures(choices, reply.get("prompt_token_ids"), reply.get("usage"))


def capture_stream(chunks: Iterable[Mapping[str, Any]] | str | bytes) -> list[Capture]:
    """The same for a whole stream, given as its chunks or as the body of server-sent events."""
    choices: dict[int, _Choice] = {}
    prompt = usage = bare_text = None
    for number, chunk in enumerate(_events(chunks) if isinstance(chunks, str | bytes) else chunks, start=1):
        for index, choice in _choices(chunk, f"Chunk {number}"):
            where = f"Choice {index} in chunk {number}"
            added = choices.setdefault(index, _Choice()).add(choice, where)
            if not added and _has_text(choice) and bare_text is None:
                bare_text = where
        prompt = chunk.get("prompt_token_ids") or prompt
        usage = chunk.get("usage") or usage
    captures = _captures(choices, prompt, usage)
    for index, streamed in choices.items():
        if streamed.finish_reason is None:
            raise CaptureError(f"The stream ended before choice {index} had a finish_reason. Pass all of its chunks.")
    # A server may send held-back text alone, but only its own count proves that no token went with it.
    if bare_text and _counted(usage) is None:
        raise CaptureError(f"{bare_text} has text but no token ids. {_CURE}")
    return captures


def event_data(event: bytes) -> bytes | None:
    """The payload of one server-sent event, or None for a comment."""
    lines = [line[5:].removeprefix(b" ") for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def split_events(body: bytes) -> list[bytes]:
    """The last item is what follows the last complete event."""
    return re.split(rb"\r?\n\r?\n", body)


@dataclass
class _Choice:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    prompt: Any = None
    finish_reason: str | None = None

    def add(self, choice: Mapping[str, Any], where: str) -> int:
        """Returns the number of tokens added. Each chunk must align by itself, or two faults could cancel."""
        entries = _entries(choice.get("logprobs"), where)
        if choice.get("token_ids") is not None:
            ids = _id_list(choice["token_ids"], f"{where}: token_ids")
        else:
            ids = [_entry_id(entry, f"{where}, token {k}") for k, entry in enumerate(entries)]
        if len(ids) != len(entries):
            raise CaptureError(
                f"{where} has {len(ids)} token ids but {len(entries)} logprobs; the lengths must be equal. {_CURE}"
            )
        self.ids += ids
        self.logprobs += [_logprob(entry.get("logprob"), f"{where}, token {k}") for k, entry in enumerate(entries)]
        self.prompt = choice.get("prompt_token_ids") or self.prompt
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        return len(ids)


def _captures(choices: dict[int, _Choice], shared_prompt: object, usage: object) -> list[Capture]:
    if not choices:
        raise CaptureError(f"The reply has no choices, and so no token ids. {_CURE}")
    captures = []
    for index, choice in sorted(choices.items()):
        if not choice.ids:
            raise CaptureError(f"Choice {index} has no token ids and no logprobs. {_CURE}")
        prompt = choice.prompt or shared_prompt
        prompt = _id_list(prompt, f"Choice {index}: prompt_token_ids") if prompt else None
        captures.append(Capture(choice.ids, choice.logprobs, prompt, choice.finish_reason))
    counted = _counted(usage)
    found = sum(len(capture.token_ids) for capture in captures)
    if counted is not None and counted != found:
        raise CaptureError(
            f"The server counted {counted} sampled tokens but sent {found} token ids. A tool or reasoning "
            f'parser can hold tokens back, as "include_reasoning": false does. {_CURE}'
        )
    return captures


def _choices(reply: object, where: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if not isinstance(reply, Mapping):
        raise CaptureError(f"{where} is a {type(reply).__name__}, not a dict. Parse its JSON, or call .model_dump().")
    if reply.get("error") or reply.get("object") == "error":
        raise CaptureError(f"{where} is a server error, with no token ids: {reply.get('error') or reply!r:.500}")
    choices = reply.get("choices") or []
    if not isinstance(choices, list) or not all(isinstance(choice, Mapping) for choice in choices):
        raise CaptureError(f"{where} has choices that are not a list of objects. Pass it as the server sent it.")
    for position, choice in enumerate(choices):
        index = choice.get("index", position)
        if not _is_id(index):
            raise CaptureError(f"{where} has the choice index {index!r:.40}. Pass it as the server sent it.")
        yield index, choice


def _entries(logprobs: object, where: str) -> list[Mapping[str, Any]]:
    """The logprobs in the chat layout, one object a token; completions have parallel lists instead."""
    if logprobs is None:
        return []
    if isinstance(logprobs, Mapping):
        content, tokens, values = (logprobs.get(key) or [] for key in ("content", "tokens", "token_logprobs"))
        if content and isinstance(content, list) and all(isinstance(entry, Mapping) for entry in content):
            return content
        if not content and isinstance(tokens, list) and isinstance(values, list):
            if tokens and len(tokens) != len(values):
                raise CaptureError(
                    f"{where} has {len(tokens)} tokens but {len(values)} logprobs; the lengths must be equal. {_CURE}"
                )
            return [{"token": tokens[k] if tokens else None, "logprob": value} for k, value in enumerate(values)]
    raise CaptureError(f"{where} has logprobs in neither the chat nor the completions layout. {_CURE}")


def _entry_id(entry: Mapping[str, Any], where: str) -> int:
    # The key comes first, because a model can write the text "token_id:7".
    value: Any = entry.get("token_id")
    if value is None:
        value = entry.get("token")
        if not (isinstance(value, str) and value.startswith("token_id:")):
            raise CaptureError(f"{where} has no token id, only the text {value!r:.40}. {_CURE}")
        match = _ID_IN_TEXT.fullmatch(value)
        if match:
            value = int(match[1])
    if not _is_id(value):
        raise CaptureError(f"{where} has the malformed token id {value!r:.40}. {_CURE}")
    return value


def _id_list(values: Any, where: str) -> list[int]:
    for value in values if isinstance(values, list | tuple) else [str(values)]:
        if not _is_id(value):
            raise CaptureError(f"{where} must be a list of whole numbers, but has {value!r:.40}. {_CURE}")
    return list(values)


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _logprob(value: object, where: str) -> float:
    # Rounding can leave a certain token's logprob just above 0.
    if isinstance(value, bool) or not isinstance(value, int | float) or not _NO_LOGPROB < value < 1e-3:
        raise CaptureError(
            f"{where} has {value!r:.40} in the place of a logprob. "
            f'Leave out "echo", and keep --logprobs-mode on logprobs, not logits. {_CURE}'
        )
    return float(value)


def _counted(usage: object) -> int | None:
    return usage.get("completion_tokens") if isinstance(usage, Mapping) else None


def _has_text(choice: Mapping[str, Any]) -> bool:
    delta = choice.get("delta")
    parts = [value for key, value in delta.items() if key != "role"] if isinstance(delta, Mapping) else []
    return any([choice.get("text"), *parts])


def _events(body: str | bytes) -> Iterator[Any]:
    for number, event in enumerate(split_events(body.encode() if isinstance(body, str) else body), start=1):
        data = event_data(event)
        if data is None or data.strip() == b"[DONE]":
            continue
        try:
            yield json.loads(data)
        except ValueError as error:
            raise CaptureError(f"Event {number} of the stream is not JSON ({error}). Pass the whole body.") from None
