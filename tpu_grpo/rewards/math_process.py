"""Compares formulas in a child process, since SymPy can spend any time and memory on 9^9^9^9."""

import json
import re
import resource
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from functools import lru_cache
from subprocess import PIPE, Popen
from typing import Any

_NOTATION = r"\\(?:begin|end)\{\w+\}|\d*\\\w?frac|\\(?:cdot|times|div|left|right)|\bor\b|\band\b"
_ONE_OVER = r"frac\W*1(?= ?[{}])|\b1 ?/|\^\{-1\}"
_TERM = r"([\d.]*\d(?:E[-+]?\d+)?|(?<=\\)[a-z]+|sqrt|[^\W_])|(?<=[\w)}]) ?[-+]"


def terms(formula: str) -> list[str]:
    """Its numbers, commands and letters, and "" for each + or - between them."""
    return sorted(re.findall(_TERM, re.sub(_NOTATION, " ", formula)))


class MathProcess:
    """By hand: loky's worker outlives a killed parent, and pebble's reruns the main script."""

    def __init__(self, seconds: float = 5) -> None:
        self._command = [sys.executable, "-PWignore", __file__, str(seconds)]
        self._lock = threading.Lock()
        self._child: Any = None

    def equal(self, answer: str, attempt: str) -> bool:
        """Whether the attempt is the answer, worked out. False past the limits."""
        with self._lock, ExitStack() as unless_answered:
            unless_answered.callback(self.close)
            if not self._child or self._child.poll() is not None:
                self._child = Popen(self._command, stdin=PIPE, stdout=PIPE, text=True, process_group=0)  # no Ctrl-C
                if self._child.stdout.readline() != "ready\n":
                    raise RuntimeError("latex2sympy2-extended did not start; install it")
            print(json.dumps([answer, attempt]), file=self._child.stdin, flush=True)
            if reply := self._child.stdout.readline():
                unless_answered.pop_all()
            return reply == "True\n"

    def close(self) -> None:
        """Ends the child."""
        child, self._child = self._child, None
        if child:
            child.kill()
            child.communicate()


def _equal(answer: str, attempt: str) -> bool:
    a, b = _parse(answer), _parse(attempt)
    calls = b.atoms(sp.Function, sp.Derivative, sp.Integral, sp.Limit, sp.Sum)
    if not _same(a, b) or _undone(attempt) > max(_undone(answer), 0):
        return False
    return all(a.has(x.func) or b.doit().has(x.func) for x in calls)


def _undone(text: str) -> int:
    """How many terms go when it is evaluated."""
    value = _parse(text).doit()
    done = sp.latex(value.expand() if value.is_number else value)
    return len(terms(re.sub(_ONE_OVER, " ", text))) - len(terms(re.sub(_ONE_OVER, " ", done)))


@lru_cache(1024)
def _parse(text: str) -> Any:
    options = tex.NormalizationConfig(malformed_operators=True), tex.ConversionConfig(lowercase_symbols=False)
    value = sp.S(tex.latex2sympy(text, None, None, False, *options)).subs("i", sp.I)
    is_system = isinstance(value, sp.FiniteSet) and all(x.is_Relational for x in value)
    return (sp.Or if " or " in text else sp.And)(*value) if is_system else value


def _is_solved(value: Any) -> bool:
    return {x.canonical.lhs.is_Symbol and x.canonical.rhs.is_number for x in value.atoms(sp.Rel)} == {True}


def _same(a: Any, b: Any) -> Any:
    if isinstance(a, sp.Set) != isinstance(b, sp.Set):  # 3 < x < 8 is an interval
        a, b = (x.as_set() if _is_solved(x) and not x.has(sp.Eq) else x for x in (a, b))
    if a.is_Relational and b.is_Relational:  # One is a multiple of the other.
        gap = sp.simplify(a.lhs - a.rhs)
        ratio = sp.simplify(gap / (b.lhs - b.rhs))
        if not gap.free_symbols or ratio.free_symbols or _is_solved(a) > _is_solved(b):
            return False
        return b.func == (a if ratio > 0 else a.reversed).func
    if a.is_Matrix:
        return a.shape == b.shape and all(map(_same, a.doit(), b.doit()))
    if isinstance(a, sp.Expr):
        gap = sp.simplify(a - b)
        return a == b or gap == 0 or (sp.Tuple(a, b).has(sp.Float) and abs(gap) < min(5e-7, abs(a) / 1e5))
    if type(a).__name__ != type(b).__name__ or len(a.args) != len(b.args):
        return False
    if isinstance(a, sp.Interval | sp.Tuple):
        return all(map(_same, a.args, b.args))
    matches = [[_same(x, y) for y in b.args] for x in a.args]
    return all(map(any, [*matches, *zip(*matches, strict=True)]))


if __name__ == "__main__":
    import sympy as sp
    from latex2sympy2_extended import latex2sympy2 as tex

    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _equal("x + 1", "1 + x")  # builds the parser, off the clock
    with suppress(ValueError):  # macOS refuses it
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))  # kills even native code
        equal = False
        with suppress(Exception):  # the parser's error
            equal = _equal(*json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(equal, file=replies, flush=True)
