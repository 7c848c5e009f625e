"""Runs `tpu-grpo` in real processes that are forked from one which has imported the large libraries, vLLM among them.

That saves up to twenty seconds a process. It hides what those imports print, the environment that they read, and the
interpreter's exit, so a test of any of those uses `support.run`. Add a file that forks to `GROUPS` in conftest.py.
"""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import os
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import jax
import psutil

from tests import support
from tests.clock import eventually
from tpu_grpo import cli

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


class Process:
    """A function in the background, with the methods of `Popen` that the tests use."""

    def __init__(self, function, environment, logs):
        self.stdout, self.stderr = (logs / "1").read_text, (logs / "2").read_text
        self._process = _SERVER.Process(target=_main, args=(function, environment, logs))
        self._process.start()
        self.kill, self.pid = self._process.kill, self._process.pid

    def output(self):
        return self.stdout() + self.stderr()

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        os.kill(self._process.pid, number)


def started(*words, fault=None, **options):
    """The command in the background. Its process first calls `fault`, such as `killed_after_step(2)`."""
    return _started(functools.partial(_command, list(map(str, words)), fault), **options)


def run(*words, status=0, **options):
    """Waits for the command to end with this status."""
    return _finish(started(*words, **options), status)


def run_script(cwd, *words):
    """Waits for a Python script to succeed. `words` are its path and its arguments."""
    return _finish(_started(functools.partial(_script, cwd, list(map(str, words)))), 0)


def killed_after_step(step):
    """A fault: SIGKILL once the step is logged, and before it can be saved."""
    return functools.partial(_after_step, step, functools.partial(signal.raise_signal, signal.SIGKILL))


def killed_while_saving(step):
    """A fault: SIGKILL when the first item of the step's checkpoint is written, and the checkpoint is not whole."""
    return functools.partial(_kill_while_saving, step)


def hung_after_step(step):
    """A fault: once the step is logged, the process waits for ever, and the watchdog's clock jumps by a day."""
    return functools.partial(_after_step, step, _hang)


def in_vllms_start(function):
    """A fault: calls the function inside the engine's start, when its schedulers run."""
    return functools.partial(_in_vllms_start, function)


def print_and_wait():
    """For `in_vllms_start`. It prints as native code does, and as Python code does."""
    _print_last_words()
    threading.Event().wait()


def print_and_abort():
    """Likewise."""
    _print_last_words()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def assert_they_end(processes):
    """Of psutil's processes. It kills those that do not."""

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    try:
        eventually(lambda: not any(map(alive, processes)))
    finally:
        for process in filter(alive, processes):
            process.kill()


@contextlib.contextmanager
def _started(function, devices=1, **variables):
    with tempfile.TemporaryDirectory() as logs:
        for descriptor in "12":
            Path(logs, descriptor).touch()
        process = Process(function, support.environment(devices, **variables), Path(logs))
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def _finish(starting, status):
    with starting as process:
        assert process.wait(900) == status, process.stdout()[-3000:] + process.stderr()[-6000:]
        return subprocess.CompletedProcess([], status, process.stdout(), process.stderr())


# The rest runs in the forked process.


def _main(function, environment, logs):
    from tests import preloaded

    os.environ.clear()
    os.environ.update(preloaded.VARIABLES | environment)
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    logging.root.handlers.clear()  # likewise, or the command could not set up its own log
    # A host whose peer was killed may sit in a collective until JAX misses the peer, by default for 100 seconds.
    jax.distributed.initialize = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=15)
    for descriptor in (1, 2):
        with (logs / str(descriptor)).open("a") as file:
            os.dup2(file.fileno(), descriptor)
    try:
        function()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and JAX leaves its slice in one


def _command(words, fault):
    if fault:
        fault()
    sys.exit(cli.main(words))


def _script(cwd, words):
    os.chdir(cwd)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def _after_step(last, fault):
    from tpu_grpo.runs.monitor import Monitor

    stepped = Monitor.stepped

    def stepped_with_fault(monitor, step, *rest):
        logged = stepped(monitor, step, *rest)
        if step == last:
            fault()
        return logged

    Monitor.stepped = stepped_with_fault


def _hang():
    from tpu_grpo.system import watchdog

    watchdog.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 86_400)
    threading.Event().wait()


def _in_vllms_start(function):
    from tpu_grpo.rollout.vllm.rollout import MaskedVllmRollout

    MaskedVllmRollout.update_params = lambda *_: function()


def _print_last_words():
    print("the key is", os.environ["JUDGE_API_KEY"], file=sys.stderr)
    os.write(1, b"native output\n")
    os.write(2, b"native error\n")


def _kill_while_saving(step):
    def watch(event, arguments):
        if event == "os.rename" and f"checkpoints/{step}.orbax-checkpoint-tmp" in str(arguments[0]):
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(watch)
