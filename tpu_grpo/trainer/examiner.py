"""A run's evaluations over all its sets: which are due, which step is the best, and whether to go on."""

import dataclasses
from collections.abc import Mapping, Sequence

from tpu_grpo.episodes.collector import Collector
from tpu_grpo.runs.evaluations.best import Standings
from tpu_grpo.runs.evaluations.statistics import Evaluation, by_set
from tpu_grpo.runs.evaluations.store import Evaluated
from tpu_grpo.tasks.stream import ReadyTask
from tpu_grpo.trainer.evaluation import Evaluator
from tpu_grpo.trainer.inputs.loading import Inputs


class Examiner:
    """Has an `Evaluator` for each set, of which `usable` holds the tasks. Every host comes to the same decisions."""

    def __init__(self, inputs: Inputs, usable: Mapping[str, Sequence[ReadyTask]], collector: Collector) -> None:
        self._patience = inputs.config.train.patience
        self._evaluators = {
            name: Evaluator(name, config, inputs.sets[name], usable[name], collector)
            for name, config in inputs.config.eval_sets.items()
        }
        self.standings = Standings(inputs.config.run.best_by)

    def confirm_baselines(self, evaluations: Sequence[Evaluation]) -> None:
        """See `Evaluator.confirm_baseline`."""
        for name, evaluator in self._evaluators.items():
            evaluator.confirm_baseline(by_set(evaluations).get(name, []))

    def recall(self, evaluations: Sequence[Evaluation]) -> None:
        """Tells it of the evaluations before this start."""
        for name, evaluator in self._evaluators.items():
            evaluator.recall(by_set(evaluations).get(name, []))
        self.standings.add(evaluations)

    def evaluate(self, step: int) -> list[Evaluated]:
        """Evaluates every set, apart from any run."""
        return [evaluator.evaluate(step) for evaluator in self._evaluators.values()]

    def evaluate_if_due(self, step: int) -> list[Evaluated]:
        """Evaluates the sets whose turn it is, and ranks the step."""
        evaluators = self._evaluators.values()
        results = [evaluator.evaluate(step) for evaluator in evaluators if evaluator.is_due(step)]
        if not all(evaluator.has_done(step) for evaluator in evaluators):
            results = [Evaluated(dataclasses.replace(found, partial=True), samples) for found, samples in results]
        self.standings.add(evaluation for evaluation, _ in results)
        return results

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` evaluations under the present settings have gone by without a new best."""
        if self._patience is None:
            return False
        digests = {name: evaluator.digest for name, evaluator in self._evaluators.items()}
        return self.standings.since_best(digests) >= self._patience
