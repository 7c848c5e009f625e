"""The recording proxy: forwards calls to a vLLM server, asking for ids and logprobs, and records them."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tpu_grpo.agents import distribution, serving
from tpu_grpo.agents.capture import Capture, CaptureError, capture_stream, capture_tokens, event_data, split_events
from tpu_grpo.agents.recording import Recorder
from tpu_grpo.agents.serving import ApiError
from tpu_grpo.protocols import Fields
from tpu_grpo.system import terminal

_PASSED_HEADERS = ("content-type", "retry-after", "x-request-id")
_CLIENT_LEFT = 499  # a status that nobody receives


@dataclass
class _Episode:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    finished: bool = False


class Proxy:
    """The proxy's routes, as `app`. Its own `key` starts and finishes episodes, each of which gets a key too."""

    def __init__(self, upstream: httpx.AsyncClient, recorder: Recorder, key: str | None = None) -> None:
        self._upstream, self._recorder = upstream, recorder
        self._keys = serving.Keys[_Episode]()
        self._own = _Episode()
        self._warned: set[str] = set()
        self.key = self._keys.issue(self._own, key)
        self.recorded = self.failed = 0
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/episodes", self._start, methods=["POST"]),
            Route("/v1/episodes/finish", self._finish, methods=["POST"]),
        ]
        self.app = serving.application(routes, self._lifespan)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self._upstream:
            yield

    async def _start(self, request: Request) -> Response:
        self._require_own_key(request)
        episode = _Episode()
        return serving.json_response({"id": episode.id, "api_key": self._keys.issue(episode)})

    async def _finish(self, request: Request) -> Response:
        """It takes the proxy's key, so that an agent cannot give itself a reward."""
        self._require_own_key(request)
        body = await serving.read_object(request)
        reward, key = body.get("reward"), body.get("api_key")
        if reward is not None and not (type(reward) in (int, float) and abs(reward) < 1e300):
            raise ApiError(400, "reward must be a number, or null for an unscored episode.", param="reward")
        episode = self._keys.find(key) if isinstance(key, str) else None
        if episode is None or episode is self._own:
            raise ApiError(404, "api_key must be the key of an episode that has not finished.", param="api_key")
        self._recorder.finish(episode.id, reward)
        episode.finished = True
        self._keys.revoke(str(key))
        return serving.json_response({"id": episode.id})

    def _require_own_key(self, request: Request) -> None:
        if self._keys.holder(request) is not self._own:
            raise ApiError(403, "An episode's key cannot start or finish episodes. Use the proxy's key.")

    async def _models(self, request: Request) -> Response:
        self._keys.holder(request)
        with _upstream_faults():
            reply = await _while_connected(request, self._upstream.get("v1/models"))
        return Response(status_code=_CLIENT_LEFT) if reply is None else _unchanged(reply)

    async def _complete(self, request: Request) -> Response:
        episode = self._keys.holder(request)
        asked = await serving.read_object(request)
        path = "v1/chat/completions" if request.url.path.endswith("/chat/completions") else "v1/completions"
        sent = _asking_for_ids(asked, chat="chat" in path)
        with _upstream_faults():
            reply = await _while_connected(request, self._forward(path, sent))
        if reply is None:
            terminal.warn(f"A client of episode {episode.id} left before its reply, which is not recorded.")
            return Response(status_code=_CLIENT_LEFT)
        if _is_stream(reply):
            return StreamingResponse(self._relay(reply, episode, asked, sent), headers=_headers(reply))
        if not reply.is_success:
            return _unchanged(reply)
        value = _parsed(reply.content)
        if value is None:
            self._report(episode, "The reply is not a JSON object. Check that --upstream names a vLLM server.")
            return _unchanged(reply)
        self._record(episode, sent, lambda: capture_tokens(value))
        return serving.json_response(_as_asked(value, asked), reply.status_code, _headers(reply))

    async def _forward(self, path: str, sent: Fields) -> httpx.Response:
        """A stream comes back open and unread, and any other reply whole."""
        reply = await self._upstream.send(self._upstream.build_request("POST", path, json=sent), stream=True)
        if not _is_stream(reply):
            async with contextlib.aclosing(reply):
                await reply.aread()
        return reply

    async def _relay(
        self, reply: httpx.Response, episode: _Episode, asked: Fields, sent: Fields
    ) -> AsyncIterator[bytes]:
        received, rest = bytearray(), b""
        # A client may hang up, or call again, as soon as it sees a finish_reason; so that waits for the record.
        held: list[bytes] = []
        try:
            async for part in reply.aiter_bytes():
                received += part
                *events, rest = split_events(rest + part)
                for event in events:
                    passed, closing = _relayed(event, asked)
                    if closing:
                        held.append(passed)
                    else:
                        yield passed
        except httpx.HTTPError as error:
            message = f"The upstream server broke off its stream ({type(error).__name__}). See its log."
            self._report(episode, message)
            held.append(serving.event(ApiError(502, message, "upstream_error").body))
        except (anyio.get_cancelled_exc_class(), GeneratorExit):
            terminal.warn(f"A client of episode {episode.id} left in the middle of a stream, which is not recorded.")
            raise
        else:
            self._record(episode, sent, lambda: capture_stream(bytes(received)))
            held.append(_relayed(rest, asked)[0] if rest.strip() else b"")
        finally:
            with anyio.CancelScope(shield=True):
                await reply.aclose()
        yield b"".join(held)

    def _record(self, episode: _Episode, sent: Fields, capture: Callable[[], list[Capture]]) -> None:
        if episode.finished:
            terminal.warn(f"Episode {episode.id} finished during one of its calls, which is not recorded.")
            return
        reshaped_by = sorted(distribution.reshaping(sent))
        try:
            self._recorder.call(episode.id, capture(), sent["temperature"], reshaped_by)
        except (CaptureError, OSError) as error:
            self._report(episode, str(error))
            return
        self.recorded += 1
        for name in reshaped_by:
            self._warn_once(f"A call sets {name!r:.40}, so it is no sample of the model itself. The recording says so.")
        if sent["temperature"] != 1:
            self._warn_once(
                "A call sets a temperature other than 1. Its logprobs reflect that only if the server runs with "
                "--logprobs-mode processed_logprobs."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            terminal.warn(text)

    def _report(self, episode: _Episode, cause: str) -> None:
        self.failed += 1
        terminal.fail(f"A reply in episode {episode.id} reached its client but is NOT recorded. {cause}")


async def _while_connected(request: Request, call: Coroutine[Any, Any, httpx.Response]) -> httpx.Response | None:
    """The call's reply, or None if the client leaves first. The call is then closed, so the server stops sampling."""
    calling, leaving = asyncio.create_task(call), asyncio.create_task(_disconnection(request))
    try:
        done, _ = await asyncio.wait([calling, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        calling.cancel()
        leaving.cancel()
    if leaving not in done:
        return calling.result()
    (reply,) = await asyncio.gather(calling, return_exceptions=True)
    if isinstance(reply, httpx.Response):  # it arrived as the client left
        await reply.aclose()
    return None


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _is_stream(reply: httpx.Response) -> bool:
    return reply.is_success and reply.headers.get("content-type", "").startswith("text/event-stream")


@contextlib.contextmanager
def _upstream_faults() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        # The error's own text can quote a header, and so the upstream key.
        message = f"The upstream server did not answer ({type(error).__name__}). Check it, and the proxy's --upstream."
        terminal.fail(message)
        raise ApiError(502, message, "upstream_error") from None


def _asking_for_ids(asked: Fields, chat: bool) -> Fields:
    # vLLM takes what a request leaves unset from generation_config.json, where a top_k would bend the samples.
    defaults = {"temperature": 1, **distribution.NEUTRAL}
    sent = asked | {name: value for name, value in defaults.items() if asked.get(name) is None}
    sent["return_token_ids"] = True
    # On TPU, vLLM answers 500 when it is asked for logprobs with no alternatives.
    if chat:
        sent |= {"logprobs": True, "top_logprobs": asked.get("top_logprobs") or 1}
    else:
        sent["logprobs"] = asked.get("logprobs") or 1
    if asked.get("stream"):
        sent["stream_options"] = _stream_options(asked) | {"include_usage": True}  # its count exposes lost tokens
    return sent


def _as_asked(reply: Fields, asked: Fields) -> Fields:
    """Removes what only the proxy asked for."""
    for part in (reply, *_choices(reply)):
        if not asked.get("return_token_ids"):
            part.pop("token_ids", None)
            part.pop("prompt_token_ids", None)
        if "logprobs" in part and not _wants_logprobs(asked):
            part["logprobs"] = None
        elif not asked.get("top_logprobs") and isinstance(part.get("logprobs"), dict):
            entries = part["logprobs"].get("content")
            if not isinstance(entries, list):
                continue
            for entry in entries:
                if isinstance(entry, dict):
                    entry["top_logprobs"] = []
    return reply


def _relayed(event: bytes, asked: Fields) -> tuple[bytes, bool]:
    """What the client gets of an event, and whether that closes a choice or the stream."""
    data = event_data(event)
    if data is None:
        return event + b"\n\n", False
    chunk = _parsed(data)
    if chunk is None:
        return event + b"\n\n", data.strip() == b"[DONE]"
    choices = _choices(chunk)
    if not choices and chunk.get("usage") and not _stream_options(asked).get("include_usage"):
        return b"", True  # many clients read choices[0] of every chunk
    closing = any(choice.get("finish_reason") for choice in choices) if choices else "usage" in chunk
    return serving.event(_as_asked(chunk, asked)), closing or "error" in chunk


def _wants_logprobs(asked: Fields) -> bool:
    return asked.get("logprobs") is not None and asked["logprobs"] is not False  # 0 asks /v1/completions for them


def _stream_options(asked: Fields) -> Fields:
    options = asked.get("stream_options")
    return options if isinstance(options, dict) else {}


def _choices(reply: Fields) -> list[Fields]:
    choices = reply.get("choices")
    return [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []


def _parsed(data: bytes) -> Fields | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _headers(reply: httpx.Response) -> dict[str, str]:
    return {name: reply.headers[name] for name in _PASSED_HEADERS if name in reply.headers}


def _unchanged(reply: httpx.Response) -> Response:
    return Response(reply.content, reply.status_code, _headers(reply))
