"""Evaluates a run afresh: its base model against a checkpoint."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tpu_grpo.errors import InputError
from tpu_grpo.runs.checkpoints import restore_weights, saved_steps
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.statistics import Evaluation
from tpu_grpo.runs.verdicts import verdict
from tpu_grpo.system import terminal
from tpu_grpo.tasks.stream import ReadyTask
from tpu_grpo.trainer.assembly import base_weights, build_parts
from tpu_grpo.trainer.evaluation import Evaluator
from tpu_grpo.trainer.loading import Inputs


def compare(inputs: Inputs, tasks: Sequence[ReadyTask], folder: RunFolder, step: int | None) -> dict[str, Any]:
    """Prints the base model's evaluation on `tasks` and, if the folder has a checkpoint, that one's and the verdict."""
    saved = sorted(int(path.name) for path in saved_steps(folder))
    if step is not None and step not in saved:  # known before a model is loaded
        raise InputError(f"{folder.path} has no checkpoint of step {step!r}. Saved steps: {saved or 'none'}.")
    parts = build_parts(inputs)
    evaluator = Evaluator(inputs.config, tasks, inputs.preparer, parts.collector, parts.rewards)
    with contextlib.closing(parts.cluster):
        before = evaluator.evaluate(0)
        terminal.say(before.describe())
        if not saved:
            terminal.say(f"That is the base model: {folder.path} has no checkpoint.")
            return {"base": _means(before), "trained": None, "verdict": None}
        parts.cluster.release_rollout_for_training()
        params, opt_state = parts.updater.state
        step, weights = restore_weights(folder, step, params, base_weights(parts.model))
        parts.updater.state = weights, opt_state
        parts.cluster.sync_weights()
        after = evaluator.evaluate(step)
    conclusion = verdict(before, after)
    terminal.say(f"{after.describe()}\n{conclusion}")
    return {"base": _means(before), "trained": _means(after), "verdict": conclusion}


def _means(evaluation: Evaluation) -> dict[str, float]:
    return {"step": evaluation.step, "unscored": evaluation.unscored} | {
        name: each.mean for name, each in evaluation.estimates().items()
    }
