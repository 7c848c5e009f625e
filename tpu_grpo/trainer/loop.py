"""The training loop."""

from tpu_grpo.config.schema import Config
from tpu_grpo.runs.monitor import Monitor
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer.assembly import Parts
from tpu_grpo.trainer.drawing import Drawing
from tpu_grpo.trainer.evaluation import EvaluationSchedule
from tpu_grpo.trainer.supervisor import Supervisor

_TRAINING = 0  # keeps training's random streams apart from evaluation's


def run_steps(
    config: Config,
    parts: Parts,
    stream: TaskStream,
    supervisor: Supervisor,
    monitor: Monitor,
    evaluations: EvaluationSchedule,
) -> None:
    """Each step is: tasks -> episodes -> rewards -> (draw more) -> advantages -> pack -> update -> sync weights."""
    drawing = Drawing(config, stream, parts.collector, parts.rewards)
    monitor.evaluated(evaluations.run_if_due(supervisor.steps_done))
    for step in range(supervisor.steps_done + 1, config.train.steps + 1):
        watch, seed = Stopwatch(), (config.run.seed, _TRAINING, step)
        parts.rewards.at_step(step - 1, config.train.steps)
        drawn = drawing.scored_groups(seed, watch)
        groups = drawn.to_train
        parts.cluster.release_rollout_for_training()
        with watch("update"):
            advantages = parts.updater.advantages(groups) * drawn.kept_any
            batch = parts.updater.pack(groups, advantages, seed)
            metrics = parts.updater.update(batch, before_apply=supervisor.commit_to_step, step=step)
        with supervisor.finishing(step):
            with watch("sync"):
                parts.cluster.sync_weights()
            logged = monitor.stepped(step, drawn.groups, metrics | watch.metrics() | drawn.metrics)
            stream.remember(drawn.groups)
        monitor.call_back(logged)
        monitor.evaluated(evaluations.run_if_due(step))
