"""What a slow phase prints."""

import queue
import re

import pytest

from tests.clock import PATIENCE, Clock
from tpu_grpo.system import terminal


def test_a_quick_phase_prints_nothing_and_a_slow_one_its_time(monkeypatch, capsys):
    clock = Clock(monkeypatch, terminal.__name__)
    for title, seconds in (("Quick", 9), ("Slow", 70)):
        with terminal.slow_phase(title):
            clock.advance(seconds)
    assert capsys.readouterr().out == "Slow\n  done in 70 s\n"


def test_a_phase_within_another_is_named_while_it_lasts_and_is_not_done_if_it_fails(monkeypatch):
    said = queue.SimpleQueue()
    monkeypatch.setattr(terminal, "say", said.put)
    with pytest.raises(KeyError), terminal.slow_work("Outer", 1e6), terminal.slow_work("In", 0.01, silent_seconds=0.01):
        lines = [said.get(timeout=PATIENCE) for _ in range(3)]
        raise KeyError
    lines += [said.get() for _ in range(said.qsize())]
    assert re.fullmatch(r"Outer\|  In(\|    \d+ s so far)+", "|".join(lines))
