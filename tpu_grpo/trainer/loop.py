"""The training loop: tasks -> sample -> rewards -> advantages -> pack -> update -> sync weights."""

import contextlib
import functools
import gc

import jax

from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.runs.checkpoints import Checkpoints, Progress, restore_weights, saved_steps
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.monitor import Monitor
from tpu_grpo.runs.statistics import verdict
from tpu_grpo.system import hosts, terminal
from tpu_grpo.system.signals import Stopped, StopSignals
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer.build import Trainer, base_weights, build_trainer
from tpu_grpo.trainer.evaluation import Evaluator, evaluate, usable_eval_tasks
from tpu_grpo.trainer.inputs import Inputs

_TRAINING = 0  # keeps training's random streams apart from evaluation's


def train(inputs: Inputs, folder: RunFolder, signals: StopSignals) -> None:
    """Runs from the folder's last checkpoint to `train.steps`."""
    terminal.say(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}.")
    if jax.process_count() > 1:
        signals.share(hosts.gather)
    trainer = build_trainer(inputs)
    gc.freeze()  # Tunix collects garbage at every sync, which would walk all the libraries' objects each time
    with contextlib.closing(trainer.cluster), contextlib.ExitStack() as stack:
        if saved := hosts.on_leader(folder.has_checkpoints):
            trainer.cluster.release_rollout_for_training()  # vLLM has filled the chips, and a restore needs room
        checkpoints = stack.enter_context(
            Checkpoints(folder, inputs.config.run, trainer.updater, base_weights(trainer.model))
        )
        progress = checkpoints.restored
        if saved:
            trainer.cluster.sync_weights()
        if progress.step:
            terminal.say(f"Resuming after step {progress.step}.")
        folder.continue_with(inputs.config, progress.step)
        evaluated = hosts.on_leader(lambda: {record["step"] for record in folder.evaluations.read()})
        with Monitor(inputs.config, folder, progress.step) as monitor:
            _run(
                inputs, trainer, checkpoints, Evaluator(inputs, trainer.collector, folder, evaluated), monitor, signals
            )


def _run(
    inputs: Inputs,
    trainer: Trainer,
    checkpoints: Checkpoints,
    evaluator: Evaluator,
    monitor: Monitor,
    signals: StopSignals,
) -> None:
    config, cluster, progress = inputs.config, trainer.cluster, checkpoints.restored
    stream = TaskStream(inputs.tasks, inputs.fits, config.run.seed, config.data.shuffle)
    stream.position, history = progress.position, History(config.data.history_size, progress.history)
    sampling = Sampling(config.rollout.temperature)
    try:
        monitor.evaluated(evaluator.run_if_due(progress.step))
        for step in range(progress.step + 1, config.train.steps + 1):
            watch, seed = Stopwatch(), (config.run.seed, _TRAINING, step)
            tasks, too_long = stream.draw(config.train.prompts_per_step)
            tasks = hosts.on_leader(functools.partial(inputs.built, tasks, history, seed)) if inputs.hook else tasks
            groups = trainer.collector.collect(tasks, config.rl.num_generations, sampling, seed, watch)
            cluster.release_rollout_for_training()
            with watch("update"):
                # From the first change of the weights to the step's record, there is no state to save.
                metrics = trainer.updater.update(groups, before_apply=signals.hold)
            signals.hold()
            with watch("sync"):
                cluster.sync_weights()
            monitor.stepped(step, groups, metrics | watch.metrics() | {"prompts/too_long": too_long})
            history.record(groups if inputs.hook else ())
            progress = Progress(step, stream.position, history.saved())
            checkpoints.save_if_due(progress)
            signals.release()
            monitor.evaluated(evaluator.run_if_due(step))
    except (Stopped, Exception) as stop:
        # A save needs every process, and only a stop signal is sure to bring them all here.
        if not signals.held and (isinstance(stop, Stopped) or jax.process_count() == 1):
            signals.hold()
            checkpoints.save(progress)
        raise
    signals.hold()
    checkpoints.save(progress)
    evaluator.conclude()


def compare(inputs: Inputs, folder: RunFolder) -> None:
    """Evaluates the base model and, if the folder has one, its last checkpoint. Nothing is written."""
    tasks, trainer = usable_eval_tasks(inputs), build_trainer(inputs)
    with contextlib.closing(trainer.cluster):
        terminal.say((before := evaluate(inputs, tasks, trainer.collector, 0)).describe())
        if not saved_steps(folder):
            terminal.say(f"That is the base model: {folder.path} has no checkpoint.")
            return
        trainer.cluster.release_rollout_for_training()
        params, opt_state = trainer.updater.state
        step, weights = restore_weights(folder, None, params, base_weights(trainer.model))
        trainer.updater.state = weights, opt_state
        trainer.cluster.sync_weights()
        terminal.say((after := evaluate(inputs, tasks, trainer.collector, step)).describe())
        terminal.say(verdict(before, after))
