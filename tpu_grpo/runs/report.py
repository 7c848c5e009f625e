"""One offline HTML page about a run. No JAX."""

import itertools
from collections.abc import Iterable
from typing import Any

import jinja2
import numpy as np
from etils import epath

from tpu_grpo.config.loading import shown_config
from tpu_grpo.runs import charts, storage
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.metrics import diagnose, mean
from tpu_grpo.runs.statistics import Evaluation, verdict
from tpu_grpo.system import terminal

_SAMPLE_STEPS = 24
_RECENT_STEPS = 10


def write_report(folder: RunFolder) -> epath.Path:
    """Writes the folder's report.html from its logs, and returns the path."""
    config, metrics = folder.config(), list(folder.metrics.read())
    evaluations = [Evaluation(**record) for record in folder.evaluations.read()]
    recent = metrics[-_RECENT_STEPS:]
    averages = {key: mean([line.get(key) for line in recent]) for line in recent for key in line}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["text"] = lambda value: terminal.printable(str(value))
    environment.filters["number"] = lambda value: "none" if value is None else f"{value:.3g}"
    page = environment.get_template("report.html").render(
        name=folder.path.name,
        config=config,
        config_text=shown_config(config),
        metrics=metrics,
        averages=averages,
        recent=len(recent),
        warnings=diagnose(averages).values() if recent else [],
        evaluations=evaluations,
        verdict=verdict(evaluations[0], evaluations[-1]) if len(evaluations) > 1 else None,
        charts=_charts(metrics, evaluations),
        size=(charts.WIDTH, charts.HEIGHT),
        groups=_groups(folder.samples.read(), [line["step"] for line in metrics]),
    )
    path = folder.path / "report.html"
    storage.write_whole(path, page)
    return path


def _charts(metrics: list[dict[str, Any]], evaluations: list[Evaluation]) -> list[charts.Chart]:
    def series(**keys: str) -> dict[str, list[tuple[int, float]]]:
        return {label: [(m["step"], m[key]) for m in metrics if m.get(key) is not None] for label, key in keys.items()}

    parts = {key.removeprefix("rewards/"): key for line in metrics for key in line if key.startswith("rewards/")}
    estimates = [(evaluation.step, evaluation.estimates()) for evaluation in evaluations]
    held_out = [(step, found["reward"].mean) for step, found in estimates if "reward" in found]
    rewards = series(training="reward/mean") | {"held out": held_out}
    if len(parts) > 1:
        rewards |= series(**parts)
    times = series(**{phase: f"time/{phase}" for phase in ("sample", "reward", "update", "sync")})
    return [
        charts.chart("Reward", rewards),
        charts.chart("Completion length, in tokens", series(mean="length/mean", longest="length/max")),
        charts.chart("Entropy, in nats a token", series(entropy="entropy")),
        charts.chart("KL to the reference", series(KL="kl")),
        charts.chart("Clipping, as a share of tokens", series(clipped="clip_fraction")),
        charts.chart("Logprob gap, sampler to trainer", series(mean="logprob_gap/mean", largest="logprob_gap/max")),
        charts.chart(
            "Wasted samples, as a share", series(equal="groups/equal_fraction", truncated="samples/truncated_fraction")
        ),
        charts.chart("Groups discarded by dynamic sampling", series(discarded="groups/discarded")),
        charts.chart("Iterations of the sampler", series(iterations="sampler/iterations")),
        charts.chart("Sampler occupancy, as a share of rows", series(live="sampler/occupancy")),
        charts.chart("Gradient norm", series(norm="grad_norm")),
        # The first step's compilation would flatten the rest.
        charts.chart("Time by phase, in seconds", {phase: pairs[1:] or pairs for phase, pairs in times.items()}),
    ]


def _groups(samples: Iterable[dict[str, Any]], steps: list[int]) -> list[list[dict[str, Any]]]:
    """The logged groups of evenly spaced steps, newest first."""
    shown = {steps[i] for i in np.linspace(0, len(steps) - 1, _SAMPLE_STEPS).round().astype(int)} if steps else set()
    kept = (sample for sample in samples if sample["step"] in shown)
    groups = [list(group) for _, group in itertools.groupby(kept, lambda sample: (sample["step"], sample["group"]))]
    return sorted(groups, key=lambda group: -group[0]["step"])
