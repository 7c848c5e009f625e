"""What a run's report and a comparison of runs share: the logs as series, and the offline HTML page. No JAX."""

import functools
from collections.abc import Iterable, Sequence

import jinja2
import numpy as np
from markupsafe import Markup

from tpu_grpo.runs import earlier_releases
from tpu_grpo.runs.evaluations.statistics import by_set
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.pages import charts
from tpu_grpo.system import terminal


class LoggedRun:
    """A run's config and logs, under the `name` that a page gives it."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name, self.config = name, folder.config()
        self.metrics = list(folder.metrics.read())
        self.evaluations = folder.evaluations.read()
        self.sets = by_set(self.evaluations)
        self.weights = earlier_releases.reward_weights(self.config)

    def series(self, key: str) -> list[tuple[int, float]]:
        """A metric's values with their steps."""
        pairs = [(line["step"], line[key]) for line in self.metrics if line.get(key) is not None]
        if key.startswith("time/") and len(pairs) > 1:
            return pairs[1:]  # the first step's compilation would flatten the rest
        return pairs

    def held_out(self, name: str) -> list[tuple[int, float]]:
        """The mean reward of each evaluation of this set, with its step."""
        estimates = [(evaluation.step, evaluation.estimates()) for evaluation in self.sets.get(name, [])]
        return [(step, found["reward"].mean) for step, found in estimates if "reward" in found]


def evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of them, evenly spaced, with the first and the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def part(macro: str, *arguments: object) -> Markup:
    """The HTML that this macro of parts.html makes."""
    return getattr(_environment().get_template("parts.html").module, macro)(*arguments)


def fitting[K](parts: Iterable[tuple[K, Markup]], budget: int) -> dict[K, Markup]:
    """Of named parts, the most wanted first, those that fit into so many bytes. That bounds a page's size."""
    kept = {}
    for key, html in parts:
        size = len(html.encode())
        if size <= budget:
            kept[key], budget = html, budget - size
    return kept


def render(template: str, name: str, drawn: Iterable[charts.Chart], **values: object) -> str:
    """The page, with those of the charts that have something to show."""
    shown = [chart for chart in drawn if chart.lines]
    return (
        _environment()
        .get_template(template)
        .render(name=name, charts=shown, size=(charts.WIDTH, charts.HEIGHT), **values)
    )


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = _text
    environment.filters["number"] = _number
    environment.filters["percent"] = lambda value: "none" if value is None else f"{100 * value:.3g}%"
    return environment


def _number(value: float | None) -> str:
    """With three digits, or whole if it is as large as a reply's length."""
    if value is None:
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def _text(value: object, limit: int = 6000) -> str:
    """Printable, and without the middle if it is long: a reply shows how it set out, and ends with its answer."""
    text = str(value)
    if len(text) <= limit + 50:
        return terminal.printable(text)
    first, last = limit // 3, limit - limit // 3
    start, end = terminal.printable(text[:first]), terminal.printable(text[-last:])
    return f"{start} [... {len(text) - limit:,} characters left out ...] {end}"
