"""Line charts as coordinates for the report's inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 380, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 10, 24
_MAX_POINTS = 400
_MAX_LINES = 8  # as many as the page has colours


@dataclass(frozen=True)
class Curve:
    """One series of a chart: its points in pixels, its last value, and its place among the series."""

    label: str
    points: list[tuple[float, float]]
    last: float
    colour: int


@dataclass(frozen=True)
class Chart:
    """What the report draws. A tick is a position in pixels and its label."""

    title: str
    lines: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: Mapping[str, Sequence[tuple[int, float]]], *, show_zeros: bool = False) -> Chart:
    """`series` maps a label to its (step, value) pairs. Long ones are averaged in windows.

    The chart has no lines if there are no values, or if all are 0 and that is not worth showing.
    """
    series = {label: [pair for pair in pairs if math.isfinite(pair[1])] for label, pairs in series.items()}
    labels = [label for label, pairs in series.items() if pairs]
    arrays = {label: _thin(np.array(series[label], float)) for label in labels[:_MAX_LINES]}
    if len(labels) > _MAX_LINES:
        title += f" (the first {_MAX_LINES} of {len(labels)})"
    if not any(show_zeros or pairs[:, 1].any() for pairs in arrays.values()):
        return Chart(title, [], [], [])
    steps, values = np.concatenate(list(arrays.values())).T
    x_range, y_ticks = (0, max(steps.max(), 1)), _ticks(min(values.min(), 0), values.max())

    def x(step: float) -> float:
        return round(float(np.interp(step, x_range, (_LEFT, WIDTH - _RIGHT))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, (y_ticks[0], y_ticks[-1]), (HEIGHT - _BOTTOM, _TOP))), 1)

    lines = []
    for label, pairs in arrays.items():
        _, last_value = series[label][-1]
        lines.append(
            Curve(label, [(x(step), y(value)) for step, value in pairs], last_value, list(series).index(label))
        )
    x_ticks = [(x(tick), f"{tick:.0f}") for tick in _ticks(*x_range) if tick <= x_range[1] and tick.is_integer()]
    return Chart(title, lines, x_ticks, [(y(tick), f"{tick:.3g}") for tick in y_ticks])


def _thin(pairs: np.ndarray) -> np.ndarray:
    return np.array([window.mean(axis=0) for window in np.array_split(pairs, min(len(pairs), _MAX_POINTS))])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    high = high if high > low else low + 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
