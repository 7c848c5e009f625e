"""A clock for tests of time limits. It stands still until the test moves it, so a busy host changes nothing."""

import time

PATIENCE = 60
"""How many real seconds a test waits for an event. Only a failing test waits that long."""


class Clock:
    """Takes the place of the `time` module in each module that is named."""

    def __init__(self, monkeypatch, *modules):
        self._now = self._last_read = 0.0
        for module in modules:
            monkeypatch.setattr(f"{module}.time", self)

    def monotonic(self):
        self._last_read = now = self._now
        return now

    def advance(self, seconds):
        self._now += seconds

    def advance_until_seen(self, seconds):
        """Returns once another thread has read the new time."""
        self.advance(seconds)
        eventually(lambda: self._last_read == self._now)


def eventually(condition):
    """Waits for what has no event of its own."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
