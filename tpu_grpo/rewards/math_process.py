"""Comparing two formulas with math-verify, in a process of its own.

math-verify's time limit needs the main thread, and SymPy can spend any amount of time and memory on an answer
such as 9^9^9^9. A child process has a main thread whoever calls, and can simply die. This file is also that
child's script, so it imports nothing of the package.

By hand, because loky's worker outlives a killed parent, and pebble's runs a script with no `__main__` guard again.
"""

import atexit
import contextlib
import json
import logging
import resource
import signal
import subprocess
import sys
import threading

_SECONDS = 5
_MEMORY_BYTES = 2 << 30


class MathProcess:
    """Starts its child at the first comparison, and again after one that killed it."""

    def __init__(self, seconds: float = _SECONDS) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def equal(self, answer: str, attempt: str) -> bool:
        """Whether the formulas have the same value. False also when the comparison runs out of time or memory."""
        with self._lock:
            reply = ""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps([answer, attempt]) + "\n")
            finally:
                if not reply:  # Also after an interrupt, or the next caller would get this reply.
                    self.close()
            return reply == "True"

    def close(self) -> None:
        """End the child, if there is one."""
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with contextlib.suppress(BrokenPipeError):
                child.communicate()

    def _start(self) -> None:
        self.close()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", __file__, str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,  # Out of reach of Ctrl-C, which would print a second traceback.
        )
        if self._exchange("") != "ready":
            raise RuntimeError("math-verify did not start; check that it is installed")

    def _exchange(self, request: str) -> str:
        assert self._child and self._child.stdin and self._child.stdout
        self._child.stdin.write(request)
        self._child.stdin.flush()
        return self._child.stdout.readline().strip()


def _serve(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    import math_verify

    def equal(*formulas: str) -> bool:
        gold, attempt = (math_verify.parse(rf"\boxed{{{each}}}", parsing_timeout=None) for each in formulas)
        return math_verify.verify(gold, attempt, timeout_seconds=None)

    equal("x + 1", "1 + x")  # The first call builds the parser, which should not count against an answer.
    with contextlib.suppress(ValueError):  # macOS refuses this limit, as does a host with a lower one.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # With no handler the alarm ends the process, even inside native code.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        verdict = equal(*json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
