"""Where evaluations are stored: their lines in one log, and each one's completions in a file of its own.

A long run's completions take gigabytes, which a single log would upload again and again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from tpu_grpo.protocols import Fields
from tpu_grpo.runs import log_lines, storage
from tpu_grpo.runs.evaluations.statistics import Evaluation

COMPLETIONS = "eval-completions"


class Evaluated(NamedTuple):
    """An evaluation, with a line like those of samples.jsonl for each of its samples."""

    evaluation: Evaluation
    samples: list[Fields]


class EvaluationStore:
    """The evaluations in a folder. One that is not `kept` is empty, and stays so."""

    def __init__(self, folder: epath.Path, kept: bool = True) -> None:
        self._folder, self._kept = folder, kept
        self.log = storage.Log(folder / "eval.jsonl", kept, log_lines.EvaluationLine)

    def read(self) -> list[Evaluation]:
        """All of them, oldest first."""
        return [Evaluation(**record) for record in self.log.read()]

    def samples(self, evaluation: Evaluation) -> Iterator[Fields]:
        """Its samples, task by task. An earlier release stored none."""
        return storage.read_lines(self._file(evaluation), log_lines.SampleLine)

    def add(self, results: Sequence[Evaluated]) -> None:
        """Stores one step's evaluations. The log comes last, so that it never names what is missing."""
        if self._kept and results:
            for evaluation, samples in results:
                storage.write_lines(self._file(evaluation), samples)
            self.log.append(evaluation.as_record() for evaluation, _ in results)

    def rewind(self, step: int) -> None:
        """Drops those after `step`."""
        dropped = [self._file(evaluation) for evaluation in self.read() if evaluation.step > step]
        self.log.rewind(step)
        for file in dropped:
            with storage.writing(file):
                file.unlink(missing_ok=True)

    def _file(self, evaluation: Evaluation) -> epath.Path:
        return self._folder / COMPLETIONS / evaluation.set / f"step-{evaluation.step}.jsonl"
