"""What counts as progress, and how a process without any is ended. Whole commands are in test_interruptions.py."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.clock import PATIENCE, Clock
from tpu_grpo import GRPOTrainer
from tpu_grpo.config.loading import load_config
from tpu_grpo.rollout.jax.stream import JaxStream
from tpu_grpo.rollout.requests import Request
from tpu_grpo.rollout.stream import Stream
from tpu_grpo.system import watchdog

LIMIT = 100
STALLED = "no progress for run.stall_timeout (100 s)"


@pytest.fixture
def wait(monkeypatch):
    """`wait(seconds)` moves the watchdog's clock, and returns when the watchdog has drawn its conclusion."""
    clock = Clock(monkeypatch, watchdog.__name__)
    clock.time = time.time
    monkeypatch.setattr(watchdog, "_LOOK_SECONDS", 0.001)

    def wait(seconds):
        for step in (seconds, 1e-6, 1e-6):
            clock.advance_until_seen(step)

    return wait


def test_a_program_is_warned_once_for_each_hang_and_lives_on(wait, capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "3f9a1c77d2e4b6a0")
    with watchdog.watching(LIMIT):
        for _ in range(5):
            wait(0.9 * LIMIT)
            watchdog.progress()
        assert not capsys.readouterr().err
        for _ in range(2):
            wait(LIMIT) or "3f9a1c77d2e4b6a0"
            wait(LIMIT)
            warning = capsys.readouterr().err
            assert warning.count(STALLED) == 1
            assert 'wait(LIMIT) or "[hidden]"' in warning
            watchdog.progress()


@pytest.mark.parametrize("longer", [lambda: watchdog.allowing(500), lambda: watchdog.transferring(2_500_000_000)])
def test_work_with_a_limit_of_its_own_gets_that_on_top(wait, capsys, longer):
    with watchdog.watching(LIMIT):
        with longer():
            wait(590)
            assert not capsys.readouterr().err
            wait(20)
            assert STALLED in capsys.readouterr().err
        wait(LIMIT)
        assert STALLED in capsys.readouterr().err


def test_a_download_is_progress_while_its_files_are_written(wait, capsys, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/a.incomplete").touch()
    with watchdog.watching(LIMIT), watchdog.downloading(str(tmp_path)):
        wait(LIMIT)
        assert not capsys.readouterr().err
        os.utime(tmp_path / "blobs/a.incomplete", (0, 0))
        wait(LIMIT)
        assert STALLED in capsys.readouterr().err


def test_a_sampler_that_spins_without_decoding_makes_no_progress(wait, capsys):
    class Spinning(Stream):
        close = _add = _cancel = lambda *_: None

        def _advance(self):
            self.usage.iterations += 1
            return {}

    stream = Spinning(8)
    stream.add({0: Request([1], 1)})
    with watchdog.watching(LIMIT):
        for _ in range(3):
            stream.advance()
            wait(0.4 * LIMIT)
    assert STALLED in capsys.readouterr().err


ENVIRONMENT = """
import sys
class Env:
    def __init__(self, task):
        pass
    def reset(self):
        return ""
    def step(self, action):
        sys.pass_time(900)
        return "", 0, True, {}
"""


@pytest.mark.parametrize("played", [False, True], ids=["long samples", "slow episodes"])
def test_a_slow_run_that_moves_is_left_alone_until_it_hangs(wait, capsys, monkeypatch, tmp_path, played):
    """Its sampling, a reward, a retry and a turn each take longer than the limit."""
    advance, advances, calls = JaxStream._advance, [], []

    def slow_advance(stream):
        advances.append(wait(0.6 * LIMIT))
        return advance(stream)

    def reward(completions):
        calls.append(wait(900))
        if len(calls) == 1:
            raise ConnectionError
        return [0] * len(completions)

    def hang(_):
        assert STALLED not in capsys.readouterr().err
        wait(LIMIT)

    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: wait(LIMIT + 0.5) if seconds == 1 else sleep(seconds))
    monkeypatch.setattr("tpu_grpo.rollout.jax.stream.MAX_ITERATIONS", 1)
    monkeypatch.setattr(JaxStream, "_advance", slow_advance)
    monkeypatch.setattr(sys, "pass_time", wait, raising=False)
    settings = f"run.dir={tmp_path}/run run.stall_timeout={LIMIT} run.reward_timeout=1000 run.tensorboard=false"
    settings += " train.steps=1 train.prompts_per_step=1 rl.num_generations=2"
    if played:
        (tmp_path / "env.py").write_text(ENVIRONMENT)
        settings += f" episode.environment={tmp_path}/env.py:Env episode.timeout=1000 episode.max_concurrent=1"
    GRPOTrainer("quickstart", overrides=settings.split(), rewards=[reward], callbacks=[hang]).train()
    assert len(advances) > 2 and len(calls) == 2
    assert STALLED in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "limit"),
    [("", 1800), ("run.reward_timeout=null", None), ("run.reward_timeout=null run.stall_timeout=60", 60)],
)
def test_rewards_without_a_limit_get_none_by_default(settings, limit):
    assert load_config(None, settings.split()).run.stall_timeout == limit


COMMAND = """
import ctypes, os, signal, sys, threading, time, types
from tpu_grpo.system import quiet, signals, watchdog

def an_episode():
    time.sleep(600)

def stop_the_clock():
    watchdog.time = types.SimpleNamespace(monotonic=lambda: 0)

def hang(sleep):
    threading.Thread(target=an_episode, daemon=True).start()
    with quiet.muffled():
        sleep(600)

%s
with signals.owning_the_process(), watchdog.watching(%s):
    %s
"""


@contextlib.contextmanager
def command(work, seconds=0.2, before=""):
    words = [sys.executable, "-c", COMMAND % (before, seconds, work)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
                os.killpg(process.pid, signal.SIGKILL)


def test_a_hang_that_holds_the_gil_while_the_output_is_redirected():
    with command("hang(ctypes.PyDLL(None).sleep)", before="stop_the_clock()") as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    for part in ("no progress for run.stall_timeout (0.2 s)", "in hang", "in an_episode"):
        assert part in errors


def test_a_forked_child_is_not_watched_and_can_exit():
    work = "os.fork() or sys.exit(signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL); sys.exit(os.wait()[1] != 0)"
    with command(work, seconds=PATIENCE / 2) as process:
        assert process.wait(PATIENCE) == 0


def test_the_time_after_ctrl_z_does_not_count(tmp_path):
    """The watchdog's clock is a file's size. faulthandler's cannot be moved, so the test outwaits it."""
    clock = tmp_path / "clock"
    clock.touch()
    before = f"watchdog.time = types.SimpleNamespace(monotonic=lambda: os.path.getsize({str(clock)!r}))"
    with command("signal.raise_signal(signal.SIGTSTP); time.sleep(0.3)", seconds=0.4, before=before) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        clock.write_text("1 byte is 1 second")
        time.sleep(1.6)
        process.send_signal(signal.SIGCONT)
        assert process.wait(PATIENCE) == 0
