"""Decides when a run may stop and when it saves, on one host or several, so that the loop need not."""

import contextlib
from collections.abc import Iterator
from typing import Self

import jax

from tpu_grpo.runs.checkpoints import Checkpoints, Progress
from tpu_grpo.system.signals import Stopped, StopSignals
from tpu_grpo.tasks.stream import TaskStream


class Supervisor:
    """A context around the loop. However the loop ends, it saves the last whole step if the weights still match it."""

    def __init__(self, signals: StopSignals, checkpoints: Checkpoints, stream: TaskStream) -> None:
        self._signals, self._checkpoints, self._stream = signals, checkpoints, stream
        self._progress = checkpoints.restored

    @property
    def steps_done(self) -> int:
        """The number of the last whole step."""
        return self._progress.step

    def commit_to_step(self) -> None:
        """Makes a stop wait for the end of this step. Once the weights change, no state can be saved before that."""
        self._signals.hold()

    @contextlib.contextmanager
    def finishing(self, step: int) -> Iterator[None]:
        """Runs the end of a step undisturbed. Then it saves if a checkpoint is due, and obeys a stop that waits."""
        self.commit_to_step()
        yield
        stream = self._stream
        self._progress = Progress(step, stream.position, stream.history.saved(), stream.keep_rate)
        self._checkpoints.save_if_due(self._progress)
        self._signals.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._can_save_after(error):
            self._signals.hold()
            self._checkpoints.save(self._progress)

    def _can_save_after(self, error: BaseException | None) -> bool:
        if self._signals.held:  # the weights are in the middle of a step
            return False
        if error is None or isinstance(error, Stopped):
            return True
        # A save needs every host, and a failure may have reached only this one.
        return isinstance(error, Exception) and jax.process_count() == 1
