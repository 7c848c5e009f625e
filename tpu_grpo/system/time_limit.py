"""Running a user's function, sync or async, under a time limit.

The function stays on the main thread, since math-verify and many code checkers set SIGALRM and fail anywhere
else. They also cancel any alarm of ours, so another thread interrupts with a different signal. That thread cannot
run while a regular expression holds the GIL, so the system's timer of CPU time sends the signal too.
"""

import asyncio
import contextlib
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from tpu_grpo.system import watchdog

_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.5
_GRACE_SECONDS = 5.0
_LONGEST_TIMER = 1e8  # seconds; the system refuses much more


class TimeLimitReached(KeyboardInterrupt):
    """A KeyboardInterrupt, because `except Exception` and asyncio both let that through."""


class _DaemonExecutor(ThreadPoolExecutor):
    """Python joins a pool's threads at exit, so one hung call in an ordinary pool would block the exit."""

    def submit[T](self, fn: Callable[..., T], /, *args: object, **kwargs: object) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:  # Raised again in whoever asks for the result.
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


class EventLoop:
    """Runs a user's coroutines on one loop, since a connection belongs to the loop that opened it.

    The loop runs on the caller's thread while that waits. One `in_background` has a thread of its own, so it also keeps
    connections alive between calls, and takes a call while another hangs.
    """

    def __init__(self, *, in_background: bool = False) -> None:
        self._in_background = in_background
        self._loop: asyncio.AbstractEventLoop | None = None

    def resolve(self, result: object) -> Any:
        """Waits for the result, if it is awaitable."""
        if not inspect.isawaitable(result):
            return result
        # Unless it is in the background, a loop that is still running belongs to an abandoned thread.
        if self._loop is None or (self._loop.is_running() and not self._in_background):
            self._loop = asyncio.new_event_loop()
            if self._in_background:  # it keeps asyncio's pool, whose threads last: a client may be bound to one
                _DaemonExecutor().submit(_serve, self._loop)
            else:
                self._loop.set_default_executor(_DaemonExecutor())
        loop = self._loop
        if self._in_background:
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), loop).result()
        try:
            return loop.run_until_complete(result)
        except BaseException:
            # The failure is reported once, by the caller; asyncio would log it again for each pending task.
            loop.set_exception_handler(lambda _loop, _context: None)
            for task in asyncio.all_tasks(loop):
                task.cancel()
            raise

    def close(self) -> None:
        """Cancels what the coroutines left running, and closes the loop."""
        loop = self._loop
        if loop and self._in_background:
            loop.call_soon_threadsafe(loop.stop)
        elif loop and not loop.is_running():
            self._loop = None
            loop.stop()
            # A task that refuses to end is left behind on its daemon thread.
            wait([_DaemonExecutor().submit(_serve, loop)], timeout=1)


def call_within[T](seconds: float | None, function: Callable[[], T], last_words: str) -> T:
    """Raises `TimeLimitReached` after `seconds`. If that is ignored, it prints `last_words` and exits."""
    with watchdog.allowing(seconds or 0):
        if threading.current_thread() is not threading.main_thread() or _inside_event_loop():
            # Signals reach only the main thread, and event loops cannot nest, as in a notebook.
            future = _DaemonExecutor().submit(function)
            if not wait([future], seconds).done:
                raise TimeLimitReached
            return future.result()
        return function() if seconds is None else _call_interruptibly(function, seconds, last_words)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    """Runs the loop until it is told to stop."""
    with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
        loop.run_forever()


def _inside_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _call_interruptibly[T](function: Callable[[], T], seconds: float, last_words: str) -> T:
    running, expired = True, False
    finished = threading.Event()
    main_thread, deadline = threading.get_ident(), time.monotonic() + seconds

    def interrupt(_signal: int, _frame: object) -> None:
        nonlocal expired
        if running and time.monotonic() >= deadline:  # with several threads, CPU time runs ahead of the clock
            expired = True
            raise TimeLimitReached

    def watch() -> None:
        if finished.wait(min(seconds, threading.TIMEOUT_MAX)):
            return
        give_up = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < give_up:
            signal.pthread_kill(main_thread, _SIGNAL)
            if finished.wait(_REPEAT_SECONDS):
                return
        # Stuck in native code or in a loop with a bare `except`. An exit at least frees the accelerator.
        print(last_words, file=sys.stderr, flush=True)
        os._exit(1)

    previous = signal.signal(_SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, _LONGEST_TIMER), _REPEAT_SECONDS)
        return function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watcher.join()
        signal.signal(_SIGNAL, previous)
        if expired:  # Even if the function caught the interrupt and made up a result.
            raise TimeLimitReached
