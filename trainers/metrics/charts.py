"""Scaling curves to the chart that templates/chart.html draws."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# The area of a chart that the curves fill, in the units of its SVG.
PLOT_LEFT = 55
PLOT_BOTTOM = 155
PLOT_WIDTH = 290
PLOT_HEIGHT = 145

Curve = list[tuple[float, float]]  # Pairs of a step and a value.


class Chart(NamedTuple):
    title: str
    polylines: dict[str, str]  # Each curve's points, as SVG wants them.
    lowest: float
    highest: float
    last_step: float
    is_logarithmic: bool


def make_chart(title: str, curves: Mapping[str, Curve], *, log_scale_from: float = math.inf) -> Chart:
    """The values get a log scale if all are positive, and the highest is over `log_scale_from` times the lowest."""
    last_step = max(step for curve in curves.values() for step, _ in curve)
    values = [value for curve in curves.values() for _, value in curve]
    lowest = min(values)
    highest = max(values)
    is_logarithmic = lowest > 0 and highest / lowest > log_scale_from

    def scaled(value: float) -> float:
        return math.log(value) if is_logarithmic else value

    bottom = scaled(lowest)
    span = scaled(highest) - bottom or 1

    def svg_point(step: float, value: float) -> str:
        x = PLOT_LEFT + PLOT_WIDTH * step / (last_step or 1)
        y = PLOT_BOTTOM - PLOT_HEIGHT * (scaled(value) - bottom) / span
        return f"{x:.1f},{y:.1f}"

    polylines = {}
    for label, curve in curves.items():
        points = [*curve, curve[-1]]  # Repeating the last point makes a curve of one point show as a dot.
        polylines[label] = " ".join(svg_point(step, value) for step, value in points)
    return Chart(title, polylines, lowest, highest, last_step, is_logarithmic)
