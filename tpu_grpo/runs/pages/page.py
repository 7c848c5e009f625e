"""What a run's report and a comparison of runs share: the logs as series, and the offline HTML page. No JAX."""

from collections.abc import Iterable

import jinja2

from tpu_grpo.runs import earlier_releases
from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.pages import charts
from tpu_grpo.system import terminal


class LoggedRun:
    """A run's config and logs, under the `name` that a page gives it."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name, self.config = name, folder.config()
        self.metrics = list(folder.metrics.read())
        self.evaluations = [Evaluation(**record) for record in folder.evaluations.read()]
        self.weights = earlier_releases.reward_weights(self.config)

    def series(self, key: str) -> list[tuple[int, float]]:
        """A metric's values with their steps."""
        pairs = [(line["step"], line[key]) for line in self.metrics if line.get(key) is not None]
        if key.startswith("time/") and len(pairs) > 1:
            return pairs[1:]  # the first step's compilation would flatten the rest
        return pairs

    def held_out(self) -> list[tuple[int, float]]:
        """The mean reward of each evaluation, with its step."""
        estimates = [(evaluation.step, evaluation.estimates()) for evaluation in self.evaluations]
        return [(step, found["reward"].mean) for step, found in estimates if "reward" in found]


def render(template: str, name: str, drawn: Iterable[charts.Chart], **values: object) -> str:
    """The page, with those of the charts that have something to show."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["text"] = lambda value: terminal.printable(str(value))
    environment.filters["number"] = lambda value: "none" if value is None else f"{value:.3g}"
    shown = [chart for chart in drawn if chart.lines]
    return environment.get_template(template).render(
        name=name, charts=shown, size=(charts.WIDTH, charts.HEIGHT), **values
    )
