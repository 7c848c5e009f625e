"""One offline HTML page about a run. No JAX."""

import itertools
import statistics
from collections.abc import Iterable

import numpy as np
from etils import epath

from tpu_grpo.config.loading import shown_config
from tpu_grpo.config.schema import Config
from tpu_grpo.protocols import Fields
from tpu_grpo.records import ENVIRONMENT
from tpu_grpo.rewards.full_marks import marks, pass_reward
from tpu_grpo.runs import storage
from tpu_grpo.runs.evaluations.verdicts import verdict
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.metrics import diagnose, mean
from tpu_grpo.runs.pages import charts
from tpu_grpo.runs.pages.page import LoggedRun, render

_SAMPLE_STEPS = 24
_RECENT_STEPS = 10
_NEAR_FULL_MARKS = 0.95
_NEARLY_ALL_GROUPS = 0.8


def write_report(folder: RunFolder) -> epath.Path:
    """Writes the folder's report.html from its logs, and returns the path."""
    run = LoggedRun(folder, folder.path.name)
    recent = run.metrics[-_RECENT_STEPS:]
    averages = {key: mean([line.get(key) for line in recent]) for line in recent for key in line}
    solved, stalled = _idle_steps(run)
    corrupt = {"samples/corrupt": sum(line.get("samples/corrupt") or 0 for line in run.metrics)}  # at any step
    findings = diagnose(averages | corrupt)
    page = render(
        "report.html",
        run.name,
        _charts(run),
        config=run.config,
        config_text=shown_config(run.config),
        metrics=run.metrics,
        averages=averages,
        recent=len(recent),
        solved=solved,
        stalled=stalled,
        warnings=[text for kind, text in findings.items() if recent and not (solved and kind == "equal")],
        evaluations=run.evaluations,
        verdict=verdict(run.evaluations[0], run.evaluations[-1], run.weights) if len(run.evaluations) > 1 else None,
        groups=_groups(folder.samples.read(), [line["step"] for line in run.metrics]),
    )
    path = folder.path / "report.html"
    storage.write_whole(path, page)
    return path


def _idle_steps(run: LoggedRun) -> tuple[str | None, str | None]:
    """What to say of the steps in which nearly all groups were equal: of those that were solved, and of the rest.

    Either kind counts if it makes up a fifth of the run, or half of its recent steps.
    """
    scored = [line for line in run.metrics if line.get("reward/mean") is not None]
    idle = [line for line in scored if (line.get("groups/equal_fraction") or 0) >= _NEARLY_ALL_GROUPS]
    recent = [line["step"] for line in scored[-_RECENT_STEPS:]]

    def opening(lines: list[Fields]) -> str | None:
        are_recent = sum(line["step"] in recent for line in lines)
        if not lines or (len(lines) < len(scored) / 5 and are_recent < len(recent) / 2):
            return None
        reward = statistics.fmean(line["reward/mean"] for line in lines)
        return (
            f"In {len(lines)} of {len(scored)} steps, between steps {lines[0]['step']} and {lines[-1]['step']}, nearly "
            f"all groups had equal rewards, with a mean of {reward:.3g}"
        )

    at_full_marks = _steps_near_full_marks(run.config, scored)
    solved = opening([line for line in idle if line["step"] in at_full_marks])
    stalled = opening([line for line in idle if line["step"] not in at_full_marks])
    if solved and scored[0]["step"] in at_full_marks:
        return None, f"{solved}. It was at full marks from the start, so the reward may not tell samples apart."
    return (
        solved and f"{solved}. That is at or near full marks: the tasks are solved, and the model needs harder tasks.",
        stalled
        and f"{stalled}. That is short of full marks, so the tasks are not solved: the model has collapsed to one kind "
        "of reply, or they are too hard for it. Look at the samples, and at the entropy.",
    )


def _steps_near_full_marks(config: Config, lines: list[Fields]) -> set[int]:
    """By the total, or else by each reward as it last scored, since they may share the tasks out."""
    keys = [f"rewards/{name}" for name, mark in marks(config).items() if mark]
    if config.rewards and not any(line.get(f"rewards/{ENVIRONMENT}") for line in lines):  # it pays nothing
        keys = [key for key in keys if key != f"rewards/{ENVIRONMENT}"]
    steps, latest = set(), dict.fromkeys(keys, 0.0)
    for line in lines:
        latest |= {key: line[key] for key in keys if line.get(key) is not None}
        by_parts = config.eval.pass_reward is None and min(latest.values(), default=0) >= _NEAR_FULL_MARKS
        if by_parts or line["reward/mean"] >= _NEAR_FULL_MARKS * pass_reward(config):
            steps.add(line["step"])
    return steps


def _charts(run: LoggedRun) -> list[charts.Chart]:
    def series(**keys: str) -> dict[str, list[tuple[int, float]]]:
        return {label: run.series(key) for label, key in keys.items()}

    parts = {key.removeprefix("rewards/"): key for line in run.metrics for key in line if key.startswith("rewards/")}
    rewards = series(training="reward/mean") | {"held out": run.held_out()}
    if len(parts) > 1:
        rewards |= series(**parts)
    times = series(**{phase: f"time/{phase}" for phase in ("sample", "reward", "update", "sync")})
    return [
        charts.chart("Reward", rewards, show_zeros=True),
        charts.chart("Completion length, in tokens", series(mean="length/mean", longest="length/max")),
        charts.chart("Entropy, in nats a token", series(entropy="entropy")),
        charts.chart("KL to the reference", series(KL="kl")),
        charts.chart("Clipping, as a share of tokens", series(clipped="clip_fraction")),
        charts.chart(
            "Logprob gap, sampler to trainer",
            series(mean="logprob_gap/mean", largest="logprob_gap/max"),
            show_zeros=True,
        ),
        charts.chart(
            "Wasted samples, as a share", series(equal="groups/equal_fraction", truncated="samples/truncated_fraction")
        ),
        charts.chart("Groups discarded by dynamic sampling", series(discarded="groups/discarded")),
        charts.chart("Iterations of the sampler", series(iterations="sampler/iterations")),
        charts.chart("Sampler occupancy, as a share", series(live="sampler/occupancy")),
        charts.chart("Gradient norm", series(norm="grad_norm")),
        charts.chart("Learning rate", series(rate="learning_rate")),
        charts.chart("Time by phase, in seconds", times),
    ]


def _groups(samples: Iterable[Fields], steps: list[int]) -> list[list[Fields]]:
    """The logged groups of evenly spaced steps, newest first."""
    shown = {steps[i] for i in np.linspace(0, len(steps) - 1, _SAMPLE_STEPS).round().astype(int)} if steps else set()
    kept = (sample for sample in samples if sample["step"] in shown)
    groups = [list(group) for _, group in itertools.groupby(kept, lambda sample: (sample["step"], sample["group"]))]
    return sorted(groups, key=lambda group: -group[0]["step"])
