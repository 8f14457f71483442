"""The report: findings, figures and the interactive view in one HTML file that works offline."""

import base64
import io
import math
from collections.abc import Callable
from functools import partial

import jinja2
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes

from attnfield.figures.deviation import plot_deviation_split, plot_head_map
from attnfield.figures.kernel import plot_kernel, plot_lag_profile
from attnfield.figures.output import panels
from attnfield.figures.rollout import plot_geometry, plot_rollout
from attnfield.figures.style import PANEL_SIZE, in_order, interval
from attnfield.figures.token_view import TokenView, view_fragment


def report_page(
    *,
    title: str,
    findings: list[str],
    facts: dict[str, str],
    rollout: pd.DataFrame,
    geometry: pd.DataFrame,
    heads: pd.DataFrame,
    kernel: pd.DataFrame,
    lag_profile: pd.DataFrame,
    kernel_head: str,
    view: TokenView,
) -> str:
    """The whole page. Each table is as its plot function takes it; `heads` is on induction."""
    pictures = {
        "cosine": _picture(plot_rollout, rollout),
        "error": _picture(partial(plot_rollout, metric="relative_error"), rollout),
        "geometry": _picture(plot_geometry, geometry, (8.6, 5.4)),
        "map": _picture(plot_head_map, heads),
        "split": _picture(plot_deviation_split, heads),
        "kernel": _picture(plot_kernel, kernel, (5.6, 5.2)),
        "lags": _picture(plot_lag_profile, lag_profile),
    }
    layers = sorted(set(rollout["layer"]))
    shown = dict.fromkeys([layers[(len(layers) - 1) // 2], layers[-1]])
    columns = [(metric, layer) for metric in ("cosine", "relative_error") for layer in shown]
    scores = {
        predictor: [_cell(rows[rows["layer"] == layer], metric) for metric, layer in columns]
        for predictor, rows in in_order(rollout, "predictor")
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("attnfield.figures"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("report.html").render(
        title=title,
        findings=findings,
        facts=facts,
        pictures=pictures,
        headings=[f"{metric.replace('_', ' ').capitalize()}, layer {at}" for metric, at in columns],
        scores=scores,
        kernel_head=kernel_head,
        view=Markup(view_fragment(view)),
    )


def _picture(
    plot: Callable[[pd.DataFrame, Axes], Axes],
    frame: pd.DataFrame,
    size: tuple[float, float] = PANEL_SIZE,
) -> str:
    """One plot as a PNG in base64."""
    figure, axes = panels(1, 1, panel_size=size)
    plot(frame, axes[0, 0])
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=180)
    return base64.b64encode(png.getvalue()).decode()


def _cell(rows: pd.DataFrame, metric: str) -> tuple[str, str]:
    """The value in the first of `rows`, and its interval."""
    if rows.empty:
        return "–", ""
    value = rows[metric].iloc[0]
    if not math.isfinite(value):
        return "diverges", ""
    low, high = (end[0] for end in interval(rows, metric))
    style = ".3f" if abs(value) < 100 else ".2g"
    return f"{value:{style}}", f"[{low:{style}}, {high:{style}}]" if low <= high else ""
