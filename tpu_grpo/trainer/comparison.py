"""What `tpu-grpo eval` does with its inputs: evaluates the base model and a checkpoint, and saves the result."""

import contextlib
from collections.abc import Mapping, Sequence

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError, RunError
from tpu_grpo.protocols import Fields
from tpu_grpo.runs.checkpoints import restore_weights, size_of
from tpu_grpo.runs.evaluations.afterwards import save_result
from tpu_grpo.runs.evaluations.best import BEST
from tpu_grpo.runs.evaluations.store import Evaluated
from tpu_grpo.runs.evaluations.verdicts import verdicts
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.pages.report import write_report
from tpu_grpo.system import hosts, terminal, watchdog
from tpu_grpo.trainer.assembly import base_weights, build_parts
from tpu_grpo.trainer.examiner import Examiner
from tpu_grpo.trainer.inputs.loading import Inputs
from tpu_grpo.trainer.inputs.sources import Usable


def compare(inputs: Inputs, usable: Mapping[str, Usable], folder: RunFolder, wanted: int | str | None) -> Fields:
    """Prints the base model's evaluations and, if the folder has a checkpoint, the `wanted` one's and the verdicts."""
    step = folder.chosen_step(wanted, inputs.config.run.best_by)  # before a model is loaded
    parts = build_parts(inputs)
    examiner = Examiner(inputs, usable, parts.collector)
    with contextlib.closing(parts.cluster):
        before, after = _shown(examiner.evaluate(0)), []
        if folder.saved_steps():
            parts.cluster.release_rollout_for_training()
            params, opt_state = parts.updater.state
            with terminal.slow_phase("Restoring the checkpoint"), watchdog.transferring(size_of(params)):
                step, weights = restore_weights(folder, step, params, base_weights(parts.model))
            parts.updater.state = weights, opt_state
            parts.cluster.sync_for_certain()
            after = _shown(examiner.evaluate(step))
    if folder.holds_run() and hosts.is_leader():
        _save(folder, inputs.config, [*before, *after], as_best=wanted == BEST)
    conclusion = "\n".join(verdicts(evaluation for evaluation, _ in [*before, *after]))
    terminal.say(conclusion or f"That is the base model: {folder.path} has no checkpoint.")
    return {"base": _means(before), "trained": _means(after), "verdict": conclusion or None}


def _save(folder: RunFolder, config: Config, results: Sequence[Evaluated], as_best: bool) -> None:
    try:
        terminal.say(f"Saved in {save_result(folder, config, results, as_best)}.")
        terminal.say(f"It is shown in {write_report(folder)}.")
    except (InputError, RunError) as error:  # someone else's run may be read-only, and the result is printed anyway
        terminal.warn(f"The run's report does not show this result. {error}")


def _shown(results: list[Evaluated]) -> list[Evaluated]:
    for evaluation, _ in results:
        terminal.say(evaluation.describe())
    return results


def _means(results: Sequence[Evaluated]) -> Fields | None:
    means: Fields = {}
    for evaluation, _ in results:
        means |= {"step": evaluation.step} | evaluation.means()
    return means or None
