"""SIGTERM, SIGHUP and Ctrl-C as an exception, raised only while there is a consistent state to save."""

import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


class Stopped(KeyboardInterrupt):
    """A KeyboardInterrupt, so that no library or reward function mistakes it for its own failure."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


class StopSignals:
    def __init__(self) -> None:
        self.held = False
        self._received: int | None = None
        self._gather: Callable[[int | None], list[int | None]] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as under nohup
        numbers = [signal.SIGINT, signal.SIGTERM, *hang_up]
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def share(self, gather: Callable[[int | None], list[int | None]]) -> None:
        """From now on a signal to any process stops them all, at the same `release`."""
        self._gather = gather

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        received = self._received
        if self._gather:
            received = next(filter(None, self._gather(received)), None)
        self.held = False
        if number := received if self._gather else self._received:
            raise Stopped(number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received is not None:
            if number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
                os._exit(128 + number)
            return
        self._received = number
        if not self.held and not self._gather:
            raise Stopped(number)


def _leave_to_the_parent() -> None:
    """A child that a reward function forks must die when it is terminated, and has no state to save."""
    if isinstance(owner := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
        owner.__exit__()


os.register_at_fork(after_in_child=_leave_to_the_parent)
