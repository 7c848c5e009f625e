"""Sets a run up around the loop: builds its parts, restores its checkpoint, and opens its logs."""

import contextlib
import gc
from collections.abc import Sequence

import jax

from tpu_grpo.runs.checkpoints import Checkpoints
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.monitor import Callback, Monitor
from tpu_grpo.system import hosts, terminal
from tpu_grpo.system.signals import StopSignals
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer import loop, task_split
from tpu_grpo.trainer.assembly import base_weights, build_parts
from tpu_grpo.trainer.evaluation import EvaluationSchedule, Evaluator
from tpu_grpo.trainer.loading import Inputs
from tpu_grpo.trainer.supervisor import Supervisor


def train(inputs: Inputs, folder: RunFolder, signals: StopSignals, callbacks: Sequence[Callback] = ()) -> None:
    """Runs from the folder's last checkpoint to `train.steps`."""
    config = inputs.config
    terminal.say(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}.")
    if jax.process_count() > 1:
        signals.share(hosts.gather)
    parts = build_parts(inputs)
    gc.freeze()  # Tunix collects garbage at every sync, which would walk all the libraries' objects each time
    with contextlib.closing(parts.cluster), contextlib.ExitStack() as stack:
        eval_tasks = task_split.usable_eval_tasks(inputs.eval_tasks, inputs.tasks, inputs.preparer)
        evaluator = Evaluator(config, eval_tasks, inputs.preparer, parts.collector, parts.rewards)
        resumes = hosts.on_leader(folder.has_checkpoints)
        if resumes:
            evaluator.confirm_baseline(folder.evaluations)
            parts.cluster.release_rollout_for_training()  # vLLM has filled the chips, and a restore needs room
        checkpoints = stack.enter_context(Checkpoints(folder, config.run, parts.updater, base_weights(parts.model)))
        progress = checkpoints.restored
        if resumes:
            parts.cluster.sync_weights()
        if progress.step:
            terminal.say(f"Resuming after step {progress.step}.")
        folder.continue_with(config, progress.step)

        monitor = stack.enter_context(Monitor(config, folder, progress.step, callbacks))
        evaluations = EvaluationSchedule(evaluator, folder.evaluations, config.eval.every, config.train.steps)
        history = History(config.data.history_size, progress.history)
        stream = TaskStream(
            inputs.tasks,
            inputs.preparer,
            config.run.seed,
            config.data.shuffle,
            history,
            progress.position,
            progress.keep_rate,
        )
        with Supervisor(signals, checkpoints, stream) as supervisor:
            loop.run_steps(config, parts, stream, supervisor, monitor, evaluations)
        evaluations.conclude()
