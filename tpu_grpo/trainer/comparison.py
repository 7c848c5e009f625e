"""Evaluates a run afresh: its base model against its last checkpoint."""

import contextlib
from collections.abc import Sequence

from tpu_grpo.runs.checkpoints import restore_weights, saved_steps
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.statistics import verdict
from tpu_grpo.system import terminal
from tpu_grpo.tasks.preparing import ReadyTask
from tpu_grpo.trainer.build import base_weights, build_parts
from tpu_grpo.trainer.evaluation import Evaluator
from tpu_grpo.trainer.inputs import Inputs


def compare(inputs: Inputs, tasks: Sequence[ReadyTask], folder: RunFolder) -> None:
    """Prints the base model's evaluation on `tasks` and, if the folder has a checkpoint, that one's and the verdict."""
    parts = build_parts(inputs)
    evaluator = Evaluator(inputs.config, tasks, inputs.preparer, parts.collector, parts.rewards)
    with contextlib.closing(parts.cluster):
        before = evaluator.evaluate(0)
        terminal.say(before.describe())
        if not saved_steps(folder):
            terminal.say(f"That is the base model: {folder.path} has no checkpoint.")
            return
        parts.cluster.release_rollout_for_training()
        params, opt_state = parts.updater.state
        step, weights = restore_weights(folder, None, params, base_weights(parts.model))
        parts.updater.state = weights, opt_state
        parts.cluster.sync_weights()
        after = evaluator.evaluate(step)
        terminal.say(after.describe())
        terminal.say(verdict(before, after))
