"""A run's evaluations over all its sets: which are due, which step is the best, and whether to go on."""

import dataclasses
from collections.abc import Mapping, Sequence

from tpu_grpo.episodes.collector import Collector
from tpu_grpo.runs.evaluations.best import Standings
from tpu_grpo.runs.evaluations.statistics import Evaluation, by_set
from tpu_grpo.runs.evaluations.store import Evaluated
from tpu_grpo.system import terminal
from tpu_grpo.trainer.evaluation import Evaluator
from tpu_grpo.trainer.inputs.loading import Inputs
from tpu_grpo.trainer.inputs.sources import Usable


class Examiner:
    """Has an `Evaluator` for each set, of which `usable` holds the tasks. Every host comes to the same decisions."""

    def __init__(self, inputs: Inputs, usable: Mapping[str, Usable], collector: Collector) -> None:
        self._patience, self._measure = inputs.config.train.patience, inputs.config.run.best_by
        self._has_warned = False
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
        """Evaluates the sets whose turn it is, and ranks the step. If the run is to stop here, it evaluates all."""
        evaluators = self._evaluators.values()
        results = [evaluator.evaluate(step) for evaluator in evaluators if evaluator.is_due(step)]
        if not all(evaluator.has_done(step) for evaluator in evaluators):
            results = [Evaluated(dataclasses.replace(found, partial=True), samples) for found, samples in results]
        self.standings.add(evaluation for evaluation, _ in results)
        if self.is_out_of_patience:
            rest = [evaluator.evaluate(step) for evaluator in evaluators if not evaluator.has_done(step)]
            self.standings.add(evaluation for evaluation, _ in rest)
            results += rest
        self._warn_of_missing_measure([evaluation for evaluation, _ in results])
        return results

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` evaluations under the present settings have gone by without a new best."""
        if self._patience is None:
            return False
        digests = {name: evaluator.digest for name, evaluator in self._evaluators.items()}
        return self.standings.since_best(digests) >= self._patience

    def _warn_of_missing_measure(self, evaluations: Sequence[Evaluation]) -> None:
        """A function names its further numbers only as it runs, so the config's check cannot know them."""
        if evaluations and not self._has_warned and not self.standings.has_scores:
            self._has_warned = True
            found = ", ".join(dict.fromkeys(name for each in evaluations for name in each.estimates()))
            terminal.warn(
                f"No evaluation has run.best_by ({self._measure}). Until one does, no best checkpoint is kept, and "
                f"train.patience counts nothing. This one has: {found}."
            )
