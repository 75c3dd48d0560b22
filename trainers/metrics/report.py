"""A run as one self-contained HTML page: scores, pictures, curves and options.

The page is made from the Jinja templates beside this file. They escape all text, and the page has no scripts.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup
from torch import Tensor

from ..recipe import Captioned, Grid, Pictures
from .charts import Curve, make_chart
from .pages import template_environment
from .pictures import image_grid


def render_report(
    title: str,
    summary: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    pictures: Markup,
    options: Mapping[str, Any],
) -> str:
    """`pictures` comes from `render_pictures` or from `pictures_in_report`."""
    charts = [make_chart(name, curves) for name, curves in curves_by_chart(rows).items()]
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


@cache
def _templates() -> jinja2.Environment:
    environment = template_environment()
    environment.filters["as_png_url"] = _as_png_url
    environment.tests["captioned"] = lambda picture: isinstance(picture, Captioned)
    environment.tests["grid"] = lambda picture: isinstance(picture, Grid)
    return environment


def _as_png_url(images: Tensor) -> str:
    png = io.BytesIO()
    image_grid(images).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
