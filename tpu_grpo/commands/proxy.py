"""`tpu-grpo proxy`."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_grpo.errors import InputError, RunError
from tpu_grpo.system import terminal
from tpu_grpo.system.signals import Stopped, StopSignals

if TYPE_CHECKING:
    import httpx

SUMMARY = "Record the token ids of calls to a vLLM server."

KEY_VARIABLE = "TPU_GRPO_PROXY_KEY"
UPSTREAM_KEY_VARIABLE = "VLLM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the upstream server, the recording and the address to listen on."""
    parser.add_argument("--upstream", required=True, metavar="URL", help="the vLLM server: http://HOST:PORT")
    parser.add_argument("--out", required=True, metavar="FILE", help="the recording, which is appended to")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8100, help="default: 8100; 0 takes any free port")
    parser.epilog = (
        f"Clients send the key in {KEY_VARIABLE}. Without that variable, a new key is kept in FILE.key while the "
        f"proxy runs. The upstream server gets {UPSTREAM_KEY_VARIABLE}, if set."
    )


def run(arguments: argparse.Namespace) -> None:
    """Serves until a stop signal, then says how many calls it recorded."""
    from tpu_grpo.agents.proxy import Proxy
    from tpu_grpo.agents.recording import Recorder
    from tpu_grpo.agents.serving import Server

    upstream, key = upstream_client(arguments.upstream, _key(UPSTREAM_KEY_VARIABLE)), _key(KEY_VARIABLE)
    with StopSignals(), contextlib.ExitStack() as stack:
        proxy = Proxy(upstream, stack.enter_context(contextlib.closing(Recorder(arguments.out))), key)
        source = KEY_VARIABLE if key else stack.enter_context(_key_file(Path(f"{arguments.out}.key"), proxy.key))
        server = stack.enter_context(contextlib.closing(Server(proxy.app, arguments.host, arguments.port)))
        with contextlib.suppress(Stopped):
            terminal.say(f"Recording calls to {upstream.base_url} in {arguments.out}. The key is in {source}.")
            terminal.say(f"OPENAI_BASE_URL={server.url}/v1")
            server.wait()
            raise RunError("The proxy's server stopped by itself. Run it with --verbose to see why.")
    terminal.say(f"Calls recorded: {proxy.recorded}.")
    if proxy.failed:
        raise RunError(f"Replies that are not recorded: {proxy.failed}. The errors above give the causes.")


def upstream_client(url: str, key: str | None = None) -> "httpx.AsyncClient":
    """A client for the server that `--upstream` names."""
    import httpx

    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        base = httpx.URL()
    # The URL is not quoted, since it may hold a password.
    if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query or base.fragment:
        raise InputError(
            f"--upstream must look like http://HOST:PORT, with no user or query. A key goes in {UPSTREAM_KEY_VARIABLE}."
        )
    return httpx.AsyncClient(
        base_url=base,
        headers={"authorization": f"Bearer {key}"} if key else None,
        timeout=httpx.Timeout(None, connect=10),
        # vLLM closes an idle connection after 5 seconds, and it batches however many calls it gets.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),
    )


def _key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that an HTTP header cannot. Use printable ASCII.")
    return key or None


@contextlib.contextmanager
def _key_file(path: Path, key: str) -> Iterator[str]:
    try:
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(key)
    except OSError as error:
        raise InputError(f"Cannot write the key to {path}: {error.strerror}. Set {KEY_VARIABLE} instead.") from error
    try:
        yield str(path)
    finally:
        path.unlink(missing_ok=True)
