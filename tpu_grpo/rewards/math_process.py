"""Compares formulas in a child process, since SymPy can spend any time and memory on 9^9^9^9.

This file is also that child's script, so it imports nothing of the package. The child ends with its parent.
"""

import json
import math
import os
import re
import resource
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import lru_cache
from subprocess import PIPE, Popen
from typing import Any

_NOTATION = r"\\(?:begin|end)\{\w+\}|\d*\\\w?frac|\\(?:cdot|times|div|left|right)|\bor\b|\band\b"  # holds no term
_NUMBER, _COMMAND, _LETTER = r"[\d.]*\d(?:E[-+]?\d+)?", r"(?<=\\)[a-z]+|sqrt", r"[^\W_]"
_TERM = rf"({_NUMBER}|{_COMMAND}|{_LETTER})|(?<=[\w)}}]) ?[-+]"
_ONE_OVER = r"frac\W*1(?= ?[{}])|\b1 ?/|\^\{-1\}"  # x/2 and (1/2)x are equally worked out
_FRACTION = r"\\\w?frac\{-?(\d+)\}\{(\d+)\}|(?<![\w.^])(\d+) ?/ ?(\d+)(?![\d.^])"
_PLAIN_NUMBER = rf"[-+]? ?\d*(?:{_NUMBER}|{_FRACTION})"


def terms(formula: str) -> list[str]:
    """Its numbers, commands and letters, and "" for each + or - between them."""
    return sorted(re.findall(_TERM, re.sub(_NOTATION, " ", formula)))


class MathProcess:
    """Starts its child at the first comparison, and again after one that killed it.

    By hand, because loky's worker outlives a killed parent, and pebble's runs a script with no `__main__` guard again.
    """

    def __init__(self, seconds: float = 5) -> None:
        self._command = [sys.executable, "-PWignore", __file__, str(seconds)]
        self._lock = threading.Lock()
        self._child: Any = None

    def equal(self, answer: str, attempt: str) -> bool:
        """Whether the attempt is the answer, worked out. False past the limits."""
        with self._lock, ExitStack() as unless_answered:
            unless_answered.callback(self.close)  # also after an interrupt, or the next caller would get this reply
            if not self._child or self._child.poll() is not None:
                command = [*self._command, str(os.getpid())]
                # Its own process group is out of reach of Ctrl-C, which would print a second traceback.
                self._child = Popen(command, stdin=PIPE, stdout=PIPE, text=True, process_group=0)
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
    if re.fullmatch(_PLAIN_NUMBER, answer) and a.doit().is_Rational and not re.fullmatch(_PLAIN_NUMBER, attempt):
        return False
    if isinstance(a, sp.Expr) and b.free_symbols - a.free_symbols:  # they cancel, and only disguise a calculation
        return False
    if not _same(a, b) or _undone(attempt) > max(_undone(answer), 0) or _reducible(attempt) > _reducible(answer):
        return False
    calls = b.atoms(sp.Function, sp.Derivative, sp.Integral, sp.Limit, sp.Sum)
    return all(a.has(call.func) or b.doit().has(call.func) for call in calls)  # or it is a call left to evaluate


def _undone(text: str) -> int:
    """How many terms go when it is evaluated."""
    value = _parse(text).doit()
    if value.is_number:
        value = value.expand()
    elif isinstance(value, sp.Expr) and not value.is_Matrix and sp.gcd(*sp.fraction(value)).free_symbols:
        value = sp.cancel(value)
    return len(terms(re.sub(_ONE_OVER, " ", text))) - len(terms(re.sub(_ONE_OVER, " ", sp.latex(value))))


def _reducible(text: str) -> int:
    """How many of its fractions are not in lowest terms."""
    return sum(math.gcd(*(int(part) for part in parts if part)) > 1 for parts in re.findall(_FRACTION, text))


@lru_cache(1024)
def _parse(text: str) -> Any:
    options = tex.NormalizationConfig(malformed_operators=True), tex.ConversionConfig(lowercase_symbols=False)
    value = sp.S(tex.latex2sympy(text, None, None, False, *options)).subs("i", sp.I)
    is_system = isinstance(value, sp.FiniteSet) and all(x.is_Relational for x in value)
    if not is_system:
        return value
    if " or " in text and "," in text.replace(", or ", ""):
        raise ValueError("The parser does not keep which equations belong together.")
    together = sp.And(*value)
    never_holds = len(together.free_symbols) == 1 and together.as_set().is_empty  # so x < 1, x > 2 is a union
    return sp.Or(*value) if " or " in text or never_holds else together


def _is_solved(value: Any) -> bool:
    """Whether each of its relations is between a variable and a number."""
    return {x.canonical.lhs.is_Symbol and x.canonical.rhs.is_number for x in value.atoms(sp.Rel)} == {True}


def _same(a: Any, b: Any) -> Any:
    """Whether they are of one kind, and equal."""
    if isinstance(a, sp.Set) != isinstance(b, sp.Set):  # 3 < x < 8 is an interval
        a, b = (x.as_set() if _is_solved(x) and not x.has(sp.Eq) else x for x in (a, b))
    if a.is_Relational and b.is_Relational:  # One is a multiple of the other.
        gap = sp.simplify(a.lhs - a.rhs)
        ratio = sp.simplify(gap / (b.lhs - b.rhs))
        is_identity = not gap.free_symbols
        if is_identity or ratio.free_symbols or (_is_solved(a) and not _is_solved(b)):
            return False
        return b.func == (a if ratio > 0 else a.reversed).func
    if a.is_Matrix:
        return a.shape == b.shape and all(map(_same, a.doit(), b.doit()))
    if isinstance(a, sp.Expr):
        gap = sp.simplify(a - b)
        is_rounded = sp.Tuple(a, b).has(sp.Float)  # Then six decimals must agree, and five leading digits.
        return a == b or gap == 0 or (is_rounded and abs(gap) < min(5e-7, abs(a) / 1e5))
    if type(a).__name__ != type(b).__name__ or len(a.args) != len(b.args):
        return False
    if isinstance(a, sp.Interval | sp.Tuple):
        return all(map(_same, a.args, b.args))
    matches = [[_same(x, y) for y in b.args] for x in a.args]  # in any order
    return all(map(any, [*matches, *zip(*matches, strict=True)]))


def _end_with(parent: int) -> None:
    """A fork of a killed parent can hold our input open, so its end of file is not enough."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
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
