"""A run as one self-contained HTML page: scores, pictures, curves and options.

The page is made from the Jinja templates beside this file. They escape all text, and the page has no scripts.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup
from torch import Tensor

from ..recipe import Captioned, Grid, Pictures
from .pictures import image_grid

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


def render_report(
    title: str,
    summary: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    pictures: Markup,
    options: Mapping[str, Any],
) -> str:
    """`pictures` comes from `render_pictures` or from `pictures_in_report`."""
    charts = [_make_chart(name, curves) for name, curves in curves_by_chart(rows).items()]
    template = _templates().get_template("report.html")
    return template.render(title=title, summary=summary, pictures=pictures, charts=charts, options=options)


def render_pictures(pictures: Pictures) -> Markup:
    return Markup(_templates().get_template("pictures.html").render(pictures=pictures).strip())


def pictures_in_report(page: str) -> Markup:
    """Return the pictures of an earlier report."""
    _, _, after_heading = page.partition("<h2>Pictures</h2>")
    pictures, _, _ = after_heading.partition("<h2>")
    return Markup(pictures.strip())


def curves_by_chart(rows: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Curve]]:
    """Group the metrics into charts. A score's training and validation curves share one, and so does all memory."""
    charts: dict[str, dict[str, Curve]] = {}
    for row in rows:
        for column, value in row.items():
            placement = _chart_and_label(column)
            if placement and value is not None:
                chart, label = placement
                curves = charts.setdefault(chart, {})
                curves.setdefault(label, []).append((row["step"], value))
    return charts


def _chart_and_label(column: str) -> tuple[str, str] | None:
    prefix, _, name = column.partition("/")
    if prefix in ("train", "val"):
        return name, prefix
    if prefix == "memory" and name.count("_") == 1:  # This takes rank0_mib, but not rank0_peak_mib.
        return "memory, MiB", name.removesuffix("_mib")
    if column in ("samples_per_s", "lr"):
        return column, ""
    return None


def _make_chart(title: str, curves: Mapping[str, Curve]) -> Chart:
    last_step = max(step for curve in curves.values() for step, _ in curve)
    values = [value for curve in curves.values() for _, value in curve]
    lowest = min(values)
    highest = max(values)

    def svg_point(step: float, value: float) -> str:
        x = PLOT_LEFT + PLOT_WIDTH * step / last_step
        y = PLOT_BOTTOM - PLOT_HEIGHT * (value - lowest) / (highest - lowest or 1)
        return f"{x:.1f},{y:.1f}"

    polylines = {}
    for label, curve in curves.items():
        points = [*curve, curve[-1]]  # Repeating the last point makes a curve of one point show as a dot.
        polylines[label] = " ".join(svg_point(step, value) for step, value in points)
    return Chart(title, polylines, lowest, highest, last_step)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["as_text"] = _as_text
    environment.filters["as_png_url"] = _as_png_url
    environment.tests["captioned"] = lambda picture: isinstance(picture, Captioned)
    environment.tests["grid"] = lambda picture: isinstance(picture, Grid)
    return environment


def _as_png_url(images: Tensor) -> str:
    png = io.BytesIO()
    image_grid(images).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_as_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)
