"""A process with no JAX and one thread, which has imported the agent's libraries and forks each run of it."""

import asyncio
import contextlib
import functools
import gc
import importlib
import inspect
import json
import numbers
import os
import select
import signal
import site
import socket
import sys
import sysconfig
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, SupportsFloat

from tpu_grpo.agents.keeper import forked, keep
from tpu_grpo.errors import InputError
from tpu_grpo.system import signals, user_code


def main(descriptor: int, trainer: int, agent: str | list[str]) -> None:
    """Each message on the control socket carries the channel of one run."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    try:
        with signals.ending_with(trainer):  # the agent's import may hang
            run = _prepare_function(agent) if isinstance(agent, str) else functools.partial(_run_command, agent)
    except InputError as error:
        control.sendall(json.dumps(str(error)).encode() + b"\n")
        return
    sys.stdout.flush()
    gc.freeze()  # a collection in a child would copy every page of the libraries
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.sendall(b"null\n")

    def start(channel: socket.socket, launcher: int) -> None:
        control.close()
        keep(channel, run, launcher)

    # A fork of a killed trainer can hold the socket open, so its end of file is not enough.
    while os.getppid() == trainer:
        if select.select([control], [], [], 0.5)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                return
            with socket.socket(fileno=descriptors[0]) as channel:
                forked(functools.partial(start, channel, os.getpid()))


def _run_command(words: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a program would inherit
    os.execvp(words[0], words)


def _prepare_function(spec: str) -> Callable[[], None]:
    before, url = set(sys.modules), os.environ["OPENAI_BASE_URL"]  # the import may change it
    function = user_code.load_callable(spec, "episode.agent")
    try:
        inspect.signature(function).bind({})
    except TypeError as error:
        raise InputError(f"episode.agent {spec!r} must take one argument, the task: {error}.") from error
    # The agent's own modules run again in each episode, so that `client = OpenAI()` at their top gets its key.
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    package = None if ".py:" in spec else spec.partition(":")[0].partition(".")[0]
    own = []
    for name in sys.modules.keys() - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        in_package = name.partition(".")[0] == package
        if file.endswith(".py") and (in_package or not file.startswith(libraries)):
            own.append(name)
    for name in own:
        parent, _, child = name.rpartition(".")
        del sys.modules[name]
        getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)  # a namespace package stays
    importlib.reload(user_code)  # it remembers the files that it has run
    if "openai" in sys.modules:
        _warm_up(sys.modules["openai"], url)
    return functools.partial(_run_function, spec)


def _warm_up(openai: ModuleType, url: str) -> None:
    """The client loads most of itself during its first call. This one goes to the trainer, which refuses its key."""
    # It only saves time, so it may fail in whatever way another version of the client does.
    with contextlib.suppress(Exception), openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        reply = {"choices": [{"index": 0, "message": {"role": "assistant", "content": ""}}], "usage": {}}
        message = openai.types.chat.ChatCompletion.construct(**reply).choices[0].message
        client.chat.completions.create(model="", messages=[{"role": "user", "content": ""}, message])


def _run_function(spec: str) -> None:
    """Standard output carries the returned value, so what the function prints joins standard error."""
    result = os.dup(1)
    os.dup2(2, 1)
    if "numpy.random" in sys.modules:  # unlike `random`, it would repeat itself in every fork
        sys.modules["numpy.random"].seed()
    with open(0, closefd=False) as task:
        value = user_code.load_callable(spec, "episode.agent")(json.load(task))
    if inspect.iscoroutine(value):
        value = asyncio.run(value)
    with open(result, "w") as file:
        json.dump(_as_json(value), file)


def _as_json(value: object) -> Any:
    """What an agent may return, in JSON's types. Anything else ends its process with a message."""
    if isinstance(value, str | SupportsFloat | None):
        return _scalar(value)
    if isinstance(value, Mapping) and value and value.keys() <= {"result", "reward"}:
        result, reward = value.get("result"), value.get("reward")
        if isinstance(result, str | SupportsFloat | None) and isinstance(reward, SupportsFloat | None):
            return {"result": _scalar(result), "reward": None if reward is None else float(reward)}
    sys.exit(
        f"The agent returned {value!r:.60}. Return text, a number or None, "
        'or {"result": text, "reward": number} with no other key.'
    )


def _scalar(value: str | SupportsFloat | None) -> str | float | None:
    if isinstance(value, str | None):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)  # a float would round a long answer
