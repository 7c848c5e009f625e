"""Ends a command that has stopped making progress, so that whatever started it can start it again.

`watching` surrounds a run, and the work calls `progress`. A wait that has a limit of its own says so with `allowing`.

A thread looks at the progress once a second. It cannot run while native code holds the GIL, so each look also winds up
faulthandler's timer, which needs no GIL, and which ends the process if the thread does not come back.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterator

from tpu_grpo.system import redaction, signals

_LOOK_SECONDS = 1.0
_LONGEST_TIMER = 1e8  # seconds; the system refuses much more
_SLOWEST_TRANSFER = 5e6  # bytes a second

_last_progress = time.monotonic()
_allowances: list[float] = []
_download_folders: list[str] = []


def progress() -> None:
    """Says that a piece of work was finished. It only reads the clock, so any loop on any thread may call it."""
    global _last_progress
    _last_progress = time.monotonic()


@contextlib.contextmanager
def allowing(seconds: float) -> Iterator[None]:
    """Surrounds work that may rightly show no progress for this long. The run's own limit comes on top."""
    _allowances.append(seconds)
    try:
        _timer.wind()
        yield
    finally:
        progress()
        _allowances.remove(seconds)
        _timer.wind()


def transferring(size: int) -> contextlib.AbstractContextManager[None]:
    """Surrounds the reading or writing of this many bytes by a library that does not say how far it is."""
    return allowing(size / _SLOWEST_TRANSFER)


@contextlib.contextmanager
def downloading(folder: str) -> Iterator[None]:
    """Meanwhile a write to any file under this folder is progress."""
    _download_folders.append(folder)
    try:
        yield
    finally:
        progress()
        _download_folders.remove(folder)


@contextlib.contextmanager
def watching(seconds: float | None) -> Iterator[None]:
    """After `seconds` without progress, prints why and every thread's stack, and exits with status 1.

    `seconds` is `run.stall_timeout`, and None watches nothing. The process of a notebook or of a user's program is not
    ours to end: there it prints the same as a warning, and the run goes on waiting.
    """
    if seconds is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        react: Callable[[], None] = functools.partial(_warn, seconds)
        if signals.owns_the_process():
            errors = os.dup(2)  # whatever redirects the standard streams later
            stack.callback(os.close, errors)
            stack.enter_context(_timer.running(seconds, errors))
            react = functools.partial(_end, seconds, errors)
        # faulthandler prints no text of ours, but it does print the name of each thread's function.
        watch = types.FunctionType(_watch.__code__.replace(co_name=f"<{_reason(seconds)}>"), globals())
        ended = threading.Event()
        thread = threading.Thread(target=watch, args=(seconds, react, ended), name="watchdog", daemon=True)
        progress()
        thread.start()
        stack.callback(thread.join)
        stack.callback(ended.set)
        yield


def _watch(seconds: float, react: Callable[[], None], ended: threading.Event) -> None:
    reported = None
    while not ended.wait(min(_LOOK_SECONDS, seconds / 4)):
        since = _last_progress
        idle = time.monotonic() - since
        _timer.wind()
        limit = _limit(seconds)
        if idle < limit or since == reported or since != _last_progress:  # an allowance or a pause may just have ended
            continue
        if any(_written_within(limit, folder) for folder in list(_download_folders)):
            progress()
        else:
            reported = since
            react()


def _limit(seconds: float) -> float:
    return seconds + max(_allowances, default=0)


def _written_within(seconds: float, folder: str) -> bool:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a finished download is renamed
                if time.time() - os.lstat(os.path.join(parent, name)).st_mtime < seconds:
                    return True
    return False


def _reason(seconds: float) -> str:
    return f"The run made no progress for run.stall_timeout ({seconds:g} s). Raise that if it is only slow."


def _end(seconds: float, errors: int) -> None:
    """Nothing is saved: the devices may be what hangs."""
    try:
        text = f"\nError: {_reason(seconds)} A training run resumes from its last checkpoint.\n{_stacks()}"
        with open(errors, "w", errors="backslashreplace", closefd=False) as file:
            file.write(text)
    finally:
        os._exit(1)


def _warn(seconds: float) -> None:
    print(f"Warning: {_reason(seconds)} It goes on waiting.\n{_stacks()}", file=sys.stderr, flush=True)


def _stacks() -> str:
    """Of all other threads. Those that stand at the same place, as hundreds of episodes may, are shown once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads_at = defaultdict(list)
    for number, frame in sys._current_frames().items():
        if number != threading.get_ident():
            threads_at["".join(traceback.format_stack(frame))].append(names.get(number, f"Thread {number}"))
    parts = [f"\n{', '.join(threads)} (most recent call last):\n{stack}" for stack, threads in threads_at.items()]
    return redaction.hide("".join(parts))


class _Timer:
    """faulthandler's timer, of which a process has one. It prints the stacks, and exits with status 1."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal's handler may interrupt its holder
        self._setting: tuple[float, int] | None = None

    @contextlib.contextmanager
    def running(self, seconds: float, errors: int) -> Iterator[None]:
        """Meanwhile it runs from each `wind`. It writes to the descriptor `errors`."""
        is_main = threading.current_thread() is threading.main_thread()  # no signal reaches another
        handles_ctrl_z = is_main and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
        try:
            if handles_ctrl_z:
                signal.signal(signal.SIGTSTP, self._suspend)
            self._setting = seconds, errors
            self.wind()
            yield
        finally:
            self.pause()
            self._setting = None
            self.resume()
            if handles_ctrl_z:
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def wind(self) -> None:
        """Starts it afresh, if it is running."""
        with self._lock:
            if self._setting:
                seconds, errors = self._setting
                delay = min(_limit(seconds) + _LOOK_SECONDS, _LONGEST_TIMER)
                faulthandler.dump_traceback_later(delay, file=errors, exit=True)

    def pause(self) -> None:
        """Stops it, and the watching thread, until `resume`."""
        self._lock.acquire()
        if self._setting:
            faulthandler.cancel_dump_traceback_later()

    def resume(self) -> None:
        """Ends a `pause`."""
        self.wind()
        self._lock.release()

    def forget(self) -> None:
        """Ends a `pause` in a forked child, which nothing watches."""
        self._lock, self._setting = threading.RLock(), None
        if signal.getsignal(signal.SIGTSTP) == self._suspend:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def _suspend(self, *_: object) -> None:
        """Ctrl-Z. The time until the process is continued does not count."""
        self.pause()
        try:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
        finally:
            progress()
            self.resume()
            signal.signal(signal.SIGTSTP, self._suspend)


_timer = _Timer()
# A child that inherits a running timer has no thread for it, and its exit would wait for that thread for ever.
os.register_at_fork(before=_timer.pause, after_in_parent=_timer.resume, after_in_child=_timer.forget)
