"""Heads' effects on a metric, and the tests of them by substitution."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from attnfield.figures.marks import head_names, label_points
from attnfield.figures.style import (
    BLUE,
    GREY,
    INK,
    VERMILION,
    add_legend,
    draw_series,
    finite,
    interval,
    require_columns,
    styled_axes,
)

_LABELLED_HEADS = 12


def plot_curves(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The metric as heads are replaced, and as only they are kept. Random heads are dashed.

    Args:
        frame: with the columns curve, ranking, heads and metric, and any interval of the last.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "curve", "ranking", "heads", "metric")
    ax = styled_axes(ax, "Number of heads", "Metric")
    for (curve, ranking), rows in frame.groupby(["curve", "ranking"], sort=False):
        color, what = (VERMILION, "replaced") if curve == "removed" else (BLUE, "alone kept")
        style = (
            {"linestyle": "-", "marker": "o"}
            if ranking == "top"
            else {"linestyle": "--", "marker": ""}
        )
        draw_series(ax, rows, "heads", "metric", f"{ranking} heads {what}", 0, color=color, **style)
    ax.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.set_xlim(0, max(1, frame["heads"].max()))
    ax.axhline(0, color=INK, linewidth=0.8, linestyle=":")
    add_legend(ax, columns=2)
    return ax


def plot_exact_effects(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The estimate against true substitution, for the heads that have both.

    Args:
        frame: with the columns layer, head, effect and exact_effect, and any intervals of the last
            two.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "layer", "head", "effect", "exact_effect")
    ax = styled_axes(ax, "Estimated effect", "Effect by substitution")
    frame = frame[np.isfinite(finite(frame["exact_effect"]))]
    points = finite(frame[["effect", "exact_effect"]])
    across, up = interval(frame, "effect"), interval(frame, "exact_effect")
    ax.hlines(points[:, 1], *across, color=GREY, linewidth=0.6)
    ax.vlines(points[:, 0], *up, color=GREY, linewidth=0.6)
    ax.plot(*points.T, "o", color=BLUE, markersize=4)
    ax.axline((0, 0), slope=1, color=INK, linewidth=0.8, linestyle=":")
    bars = np.stack(np.broadcast_arrays(np.linspace(*across, 9), points[:, 1]), -1).reshape(-1, 2)
    largest = np.argsort(-np.abs(points).max(1, initial=0))[:_LABELLED_HEADS]
    label_points(ax, head_names(frame.iloc[largest]), points[largest], np.vstack([points, bars]))
    return ax
