"""Two training steps, which nothing logs or saves. The first compiles, and the second is measured."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax

from tpu_grpo.errors import RunError
from tpu_grpo.models.decoder import flatten
from tpu_grpo.preflight.findings import Check
from tpu_grpo.records import ENVIRONMENT, Episode, Group
from tpu_grpo.runs.checkpoints import checksum
from tpu_grpo.runs.metrics import diagnose, group_metrics
from tpu_grpo.system import terminal
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.order import Place
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer.assembly import Parts
from tpu_grpo.trainer.inputs.loading import Inputs
from tpu_grpo.trainer.loop import draw_groups

_FIRST_STEP_TOKENS = 64
_SAMPLES_A_CORRUPT_ONE = 256  # rounding alone may flag one in several hundred; see docs/training.md
_LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COPYING = ("jit(take_lanes)", "jit(_identity_fn)")
"""Programs that only copy, and have a size for each need: the JAX sampler's for its lanes, and the hosts' messages."""


class Steps:
    """Takes the steps with the trainer's own parts. `metrics` and `compiled` are of the last."""

    def __init__(self, inputs: Inputs, parts: Parts) -> None:
        self._inputs, self._parts = inputs, parts
        self._places: dict[str, Place] = {}
        self.metrics: dict[str, float] = {}
        self.compiled: list[str] = []
        self.made_up_rewards = False

    def first(self, check: Check) -> None:
        """A real update and its sync. Replies are cut short to save time, unless a player or a grammar shapes them."""
        parts, rollout = self._parts, self._inputs.config.rollout
        if not (self._inputs.player or self._inputs.grammar):
            limit = min(rollout.max_completion_tokens, _FIRST_STEP_TOKENS)
            short = rollout.model_copy(update={"max_completion_tokens": limit})
            parts = dataclasses.replace(parts, collector=dataclasses.replace(parts.collector, rollout=short))
        before = checksum(flatten(parts.updater.state[0]))
        self._take(check, 1, parts)
        if not self.metrics["grad_norm"] or checksum(flatten(parts.updater.state[0])) == before:
            raise RunError(
                f"The update taught nothing, so the sync was not put to the test. The gradient's norm is "
                f"{self.metrics['grad_norm']:g}, and the learning rate {self.metrics['learning_rate']:g}."
            )
        check.summary = "The weights were updated, and the sampler holds the new ones."

    def second(self, check: Check) -> None:
        """A whole step, sampled from the weights that the first step made."""
        with _compilations() as self.compiled:
            self._take(check, 2, self._parts)
        warnings = diagnose(dict(self.metrics))
        if "unscored" in warnings:
            raise RunError(warnings["unscored"])
        for text in warnings.values():
            terminal.warn(text)
        check.summary = (
            f"After that sync the gap in {self._inputs.config.model.dtype} is {self.metrics['logprob_gap/mean']:.1e} "
            f"nats a token, over {self.metrics['logprob_gap/tokens']:,} tokens; the limit is "
            f"{self._parts.updater.gap_limit:g}."
        )

    def check_compilations(self, check: Check) -> None:
        """Raises RunError if the second step compiled a program, as every later one then might."""
        check.figures = {"programs": self.compiled}
        programs = sorted(set(self.compiled) - set(_COPYING))
        if programs:
            raise RunError(f"The second step compiled {', '.join(programs)}. A run would wait for that, step by step.")
        check.summary = "The second step compiled no program that computes."

    def _take(self, check: Check, step: int, parts: Parts) -> None:
        inputs, config = self._inputs, self._inputs.config
        history = History(config.data.history_size)
        tasks = TaskStream(inputs.supplies, config.run.seed, history, self._places)
        watch, seed = Stopwatch(), (config.run.seed, step)
        for caller in parts.rewards.values():
            caller.at_step(0, config.train.steps)
        drawn = draw_groups(config, tasks, parts.collector, parts.rewards, seed, watch)
        self._places, groups = tasks.places, drawn.to_train
        self.made_up_rewards = step == 1 or not _teach(groups, config.rl.mask_truncated)
        if self.made_up_rewards:
            groups = _with_made_up_rewards(groups)
        parts.cluster.release_rollout_for_training()
        if step == 1:
            parts.updater.compile_every_size()
        with watch("update"):
            learned = parts.updater.learn(groups, seed).metrics
        with watch("sync"):
            parts.cluster.sync_for_certain()
        of_groups = {name: value for name, value in group_metrics(drawn.groups).items() if value is not None}
        self.metrics = of_groups | learned | watch.metrics() | drawn.metrics
        check.figures = {name: float(value) for name, value in self.metrics.items()}
        corrupt = learned["samples/corrupt"]
        checked = len(groups) * config.rl.num_generations - learned["samples/skipped"] + corrupt
        if corrupt * _SAMPLES_A_CORRUPT_ONE > checked:
            raise RunError(f"{corrupt} of about {checked} samples are corrupt. A run would drop them, step by step.")
        if not learned["updated"]:
            raise RunError(f"No update was applied: the gradient's norm is {learned['grad_norm']}.")


def _teach(groups: Sequence[Group], mask_truncated: bool) -> bool:
    """Whether these groups' own rewards lead to an update."""
    unequal = [group for group in groups if not group.has_equal_rewards]
    return any(not (mask_truncated and each.truncated) for group in unequal for each in group.episodes)


def _with_made_up_rewards(groups: Sequence[Group]) -> list[Group]:
    """Every other member gets 1, and none counts as truncated, so that all are trained on."""

    def member(index: int, episode: Episode) -> Episode:
        whole = tuple(dataclasses.replace(each, stop_reason="stop") for each in episode.trajectories)
        return Episode(whole, reward=index % 2, reward_parts={ENVIRONMENT: index % 2})

    return [Group(g.task, tuple(member(*each) for each in enumerate(g.episodes)), g.source) for g in groups]


@contextlib.contextmanager
def _compilations() -> Iterator[list[str]]:
    """Collects the name of each program that JAX lowers meanwhile, whether or not a cache on disk then has it."""
    names: list[str] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _LOWERING:
            names.append(str(details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
