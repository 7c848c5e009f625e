"""OpenAI's chat format: a request as messages for a chat template, and replies as a body or a stream."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tpu_grpo.agents.serving import ApiError
from tpu_grpo.episodes.session import Reply
from tpu_grpo.protocols import Fields
from tpu_grpo.records import Message

Limit = Annotated[int, Field(ge=1)]
"""A count in a request, which cannot be 0."""
Stops = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
"""Stop strings, which a client may give as one string or as a list."""


def _text(content: object) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported, not images, audio or files")
    return "\n".join(part["text"] for part in content)


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, value: object) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


class _Function(_Part):
    name: str
    arguments: str | Fields = "{}"


class _ToolCall(_Part):
    id: str = ""
    function: _Function


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    tool_calls: list[_ToolCall] = Field(default_factory=list)

    def for_template(self) -> Message:
        message: Message = self.model_dump(exclude={"tool_calls"}) | {"role": self.role.replace("developer", "system")}
        for call in self.tool_calls:
            function = {"name": call.function.name, "arguments": _decoded(call.function.arguments)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class _StreamOptions(_Part):
    include_usage: bool = False


class ChatRequest(_Part):
    """The fields of a chat request that the endpoint acts on. Others are let through, and null means unset."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[Fields] = Field(default_factory=list)
    tool_choice: Any = "auto"
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: Stops = ()
    n: Annotated[Limit, Field(le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: bool = False
    return_token_ids: bool = False


def parse_request(body: Fields) -> ChatRequest:
    """Validates a request's body. Its first fault becomes a 400 that names the field."""
    try:
        return ChatRequest.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ApiError(400, f"{where}: {first['msg']}. Correct the request.", param=where) from None


def _decoded(arguments: str | Fields) -> Any:
    """Templates encode the arguments themselves."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def choice(index: int, reply: Reply, message: Message, request: ChatRequest, decode: Callable[..., str]) -> Fields:
    """One item of a completion's `choices`, with logprobs and token ids if the request asked for them."""
    calls_tools = "tool_calls" in message and reply.stop_reason == "stop"
    finish_reason = "tool_calls" if calls_tools else reply.stop_reason
    found: Fields = {"index": index, "message": message, "finish_reason": finish_reason, "logprobs": None}
    if request.logprobs:
        entries: list[Fields] = [
            {"token": decode([token]), "logprob": value, "bytes": None, "top_logprobs": []}
            for token, value in zip(reply.tokens, reply.logprobs, strict=True)
        ]
        found["logprobs"] = {"content": entries}
    if request.return_token_ids:
        found |= {"prompt_token_ids": list(reply.prompt), "token_ids": list(reply.tokens)}
    return found


def completion(model: str, choices: list[Fields], replies: Sequence[Reply]) -> Fields:
    """The whole body of an answer. Its `usage` counts the prompt once, however many choices there are."""
    prompt, sampled = len(replies[0].prompt), sum(len(reply.tokens) for reply in replies)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def chunks(whole: Fields, include_usage: bool) -> Iterator[Fields]:
    """A finished completion as a stream. The samplers return whole replies, so there is nothing to send earlier."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for each in whole["choices"]:
        rest = dict(each)
        empty: Fields = {"index": each["index"], "delta": {}, "logprobs": None, "finish_reason": None}
        delta, reason = dict(rest.pop("message")), rest.pop("finish_reason")
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(delta["tool_calls"])]
        opening = {"delta": {"role": delta.pop("role"), "content": ""}}
        for part in (opening, rest | {"delta": delta}, {"finish_reason": reason}):
            yield head | {"choices": [empty | part]}
    if include_usage:
        yield head | {"choices": [], "usage": whole["usage"]}
