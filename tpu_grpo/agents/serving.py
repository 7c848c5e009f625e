"""The HTTP layer of the proxy and of the trainer's endpoint: keys, the body limit, and errors as OpenAI shapes them."""

import hashlib
import json
import logging
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tpu_grpo.errors import RunError
from tpu_grpo.protocols import Fields

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
"""Where a server listens unless told otherwise, so that only this machine reaches it."""
MAX_BODY_BYTES = 16 << 20
"""A longer request is refused with a 413."""
END_OF_STREAM = b"data: [DONE]\n\n"
"""The event after a stream's last chunk."""
# Longer than a client keeps an idle connection, so that a call never meets one that is just closing.
_KEEP_ALIVE_SECONDS = 600
_SHUTDOWN_SECONDS = 5


class ApiError(Exception):
    """A refusal that reaches the client with this status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Keys[T]:
    """Which holder each live key stands for. Only digests are kept, so a look-up's timing tells nothing."""

    def __init__(self) -> None:
        self._holders: dict[bytes, T] = {}

    def issue(self, holder: T, key: str | None = None) -> str:
        """Returns a key that stands for `holder` until it is revoked: the given one, or else a random one."""
        key = key or f"sk-{secrets.token_urlsafe(24)}"
        self._holders[_digest(key)] = holder
        return key

    def revoke(self, key: str) -> None:
        """Makes the key invalid. An unknown one is ignored."""
        self._holders.pop(_digest(key), None)

    def find(self, key: str) -> T | None:
        """The key's holder, or None if the key is not live."""
        return self._holders.get(_digest(key))

    def holder(self, request: Request) -> T:
        """The holder of the request's bearer key. A request without a live key is refused with a 401."""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        holder = self.find(key.strip()) if scheme.lower() == "bearer" else None
        if holder is None:
            raise ApiError(
                401,
                "The API key is wrong, or its episode has finished. Use the key that came with this base URL.",
                "invalid_api_key",
            )
        return holder


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


async def read_object(request: Request) -> Fields:
    """The body as a JSON object; an empty body is an empty object."""
    too_large = ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        value = json.loads(body or "{}")
        # Python reads NaN, 1e999 and half an emoji, none of which a tokenizer or a server takes.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ClientDisconnect:
        raise ApiError(400, "The connection closed in the middle of the body.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return value


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """The value as compact, ASCII-only JSON."""
    return Response(_encode(value), status, headers, "application/json")


def event(value: object) -> bytes:
    """The value as one server-sent event of a stream."""
    return b"data: " + _encode(value) + b"\n\n"


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


_NO_RESPONSES = (
    "The Responses API is not served: use chat completions. "
    "With the OpenAI Agents SDK, first call agents.set_default_openai_api('chat_completions'). "
)


def application(routes: Sequence[Route], lifespan: Any = None) -> Starlette:
    """An app of these routes that answers every failure, a wrong path too, with an error in OpenAI's shape."""
    served = ", ".join(route.path for route in routes)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            cure = _NO_RESPONSES if request.url.path.rstrip("/").endswith("/responses") else ""
            error = ApiError(error.status_code, f"{error.detail}. {cure}This server has {served}.")
        elif not isinstance(error, ApiError):
            logger.error("A call failed inside the server.", exc_info=error)
            error = ApiError(500, "The call failed inside the server. See its log.")
        return json_response(error.body, error.status)

    handlers = dict.fromkeys((ApiError, HTTPException, Exception), refuse)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


class Server:
    """Serves from a thread, which leaves signals and the main thread to the caller. It listens once constructed."""

    def __init__(self, app: Starlette, host: str = LOOPBACK, port: int = 0) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise RunError(f"Cannot listen on {host}, port {port}: {error}. Choose another address.") from error
        # Connections inherit this. Without it each reply's body waits 40 ms for its header's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            app,
            loop="asyncio",
            ws="none",
            log_config=None,
            access_log=False,  # a URL can hold a key
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Blocks until the server has ended. Signals still reach the caller."""
        while self._thread.is_alive():
            self._thread.join(1)

    def close(self) -> None:
        """Stops listening, gives calls in progress a few seconds, and waits for the thread."""
        self._server.should_exit = True
        self._thread.join()
