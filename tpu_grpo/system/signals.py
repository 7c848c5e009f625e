"""How a process ends. SIGTERM, SIGHUP and Ctrl-C become an exception, raised only while there is a state to save."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Self

_THREADS_GRACE_SECONDS = 5
_PARENT_CHECK_SECONDS = 0.2

_process_is_ours = threading.Event()


@contextlib.contextmanager
def owning_the_process() -> Iterator[None]:
    """Surrounds a command, which may end its process at once. A notebook's or a program's is not ours to end."""
    _process_is_ours.set()
    try:
        yield
    finally:
        _process_is_ours.clear()


def owns_the_process() -> bool:
    """Whether a command is running, and not a user's program."""
    return _process_is_ours.is_set()


def end_process(status: int) -> NoReturn:
    """Exits. Python would wait for ever for a thread that the user's code left running, and the slice with it."""

    def give_up_on_threads() -> None:
        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        if others:
            try:
                atexit._run_exitfuncs()
                sys.stdout.flush()
                sys.stderr.flush()
            finally:  # a log handler may have closed a stream
                os._exit(status)

    timer = threading.Timer(_THREADS_GRACE_SECONDS, give_up_on_threads)
    timer.daemon = True
    timer.start()
    sys.exit(status)


@contextlib.contextmanager
def ending_with(parent: int) -> Iterator[None]:
    """In a child of the process `parent`: meanwhile this one ends when that does, even by SIGKILL.

    Linux's own signal for this comes as soon as the thread that forked ends, and macOS has none.
    """
    left = threading.Event()

    def watch() -> None:
        while os.getppid() == parent:
            if left.wait(_PARENT_CHECK_SECONDS):
                return
        os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        left.set()
        watcher.join()


class Stopped(KeyboardInterrupt):
    """A KeyboardInterrupt, so that no library or reward function mistakes it for its own failure."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


class StopSignals:
    """A context in which a stop signal raises `Stopped`, and which restores the earlier handlers."""

    def __init__(self) -> None:
        self.held = False
        self._received: int | None = None
        self._gather: Callable[[int | None], list[int | None]] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # no signal reaches it
            return self
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it, and that stands
            numbers.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None: native code had set it

    def share(self, gather: Callable[[int | None], list[int | None]]) -> None:
        """From now on a signal to any process stops them all, at the same `release`."""
        self._gather = gather

    def hold(self) -> None:
        """Makes a signal wait for `release`."""
        self.held = True

    def release(self) -> None:
        """Raises `Stopped` if a signal has come, and lets later ones through."""
        if self._gather:
            received = [number for number in self._gather(self._received) if number]
            self.held = False
        else:
            self.held = False  # first, so that no signal slips between the two lines
            received = [self._received] if self._received else []
        if received:
            raise Stopped(received[0])

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received is not None:
            if number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
                if owns_the_process():
                    os._exit(128 + number)
                raise KeyboardInterrupt
            return
        self._received = number
        if not self.held and not self._gather:
            raise Stopped(number)


def _leave_to_the_parent() -> None:
    """A child that a reward function forks must die when it is terminated, and has no state to save."""
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(owner, StopSignals):
        owner.__exit__()


os.register_at_fork(after_in_child=_leave_to_the_parent)
