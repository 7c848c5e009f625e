"""Comparing two formulas with math-verify, in a child process, since SymPy can spend any time and memory on 9^9^9^9.

This file is also that child's script, so it imports nothing of the package. The child ends when its input closes.
By hand, because loky's worker outlives a killed parent, and pebble's runs a script with no `__main__` guard again.
"""

import contextlib
import json
import logging
import resource
import signal
import sys
import threading
from subprocess import PIPE, Popen
from typing import Any

_MEMORY_BYTES = 2 << 30


def is_close(a: Any, b: Any, rounded: bool) -> bool:
    """Exactly equal, unless one was written as a decimal. Then six decimals agree, and five leading digits."""
    return a == b or (rounded and abs(a - b) < 5e-7 and abs(a - b) <= abs(a) / 100_000)


class MathProcess:
    """Starts its child at the first comparison, and again after one that killed it."""

    def __init__(self, seconds: float = 5) -> None:
        self._command = [sys.executable, "-P", "-W", "ignore", __file__, str(seconds)]
        self._lock = threading.Lock()
        self._child: Any = None

    def equal(self, answer: str, attempt: str) -> bool:
        """False also when the comparison runs out of time or memory."""
        with self._lock, contextlib.ExitStack() as unless_answered:
            unless_answered.callback(self.close)  # Also after an interrupt, or the next caller would get this reply.
            if self._child is None or self._child.poll() is not None:
                # Its own process group is out of reach of Ctrl-C, which would print a second traceback.
                self._child = Popen(self._command, stdin=PIPE, stdout=PIPE, text=True, process_group=0)
                if self._child.stdout.readline() != "ready\n":
                    raise RuntimeError("math-verify did not start; check that it is installed")
            print(json.dumps([answer, attempt]), file=self._child.stdin, flush=True)
            reply = self._child.stdout.readline()
            if reply:
                unless_answered.pop_all()
            return reply == "True\n"

    def close(self) -> None:
        """Ends the child. The next comparison starts another."""
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.communicate()


def _serve(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import grader
    from sympy import Float, Tuple

    def same_number(a: Any, b: Any, *options: int, stock: Any = grader.sympy_numeric_eq) -> bool:
        """The stock test has an absolute tolerance, within which all small values are equal."""
        if a.is_Matrix:
            return stock(a, b, *options)  # which comes back here for each entry
        a, b = a.doit(), b.doit()
        return a.is_number and b.is_number and is_close(a.evalf(30), b.evalf(30), a.has(Float) or b.has(Float))

    def equal(*formulas: str) -> bool:
        # Not math-verify's own reading, which drops letters that could be units, and takes R for r.
        options = NormalizationConfig(malformed_operators=True, nits=True), ConversionConfig(lowercase_symbols=False)
        try:
            pair = [latex2sympy(x, None, not grader.should_treat_as_complex(x), False, *options) for x in formulas]
        except Exception:  # The parser raises plain Exception for what is no formula.
            return False
        equations = list(filter(grader.is_equation, pair))
        if len(equations) == 1:  # x = 5 and f(x) = 2x name a value. math-verify would also cut x + y = 5 down to 5.
            left, right = grader.take_first_relation(equations[0]).lhs, grader.take_last_relation(equations[0]).rhs
            is_name = left.is_Symbol or isinstance(left, Tuple) or (left.is_Function and right.free_symbols)
            if left.free_symbols and not is_name:
                return False
        return grader.verify(*pair, timeout_seconds=None)

    grader.sympy_numeric_eq = same_number
    equal("x + 1", "1 + x")  # The first call builds the parser, which should not count against an answer.
    with contextlib.suppress(ValueError):  # macOS refuses this limit, as does a host with a lower one.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # With no handler, it ends the process even inside native code.
        print(equal(*json.loads(line)), file=replies, flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
