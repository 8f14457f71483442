"""Open-loop rollouts: their scores by layer, their geometry and where their error comes from."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from attnfield.figures.labels import plain_label, token_label
from attnfield.figures.marks import label_points, note, value_bars
from attnfield.figures.scales import ceiling, plain_log_ticks, without_outliers
from attnfield.figures.style import (
    add_legend,
    draw_series,
    finite,
    in_order,
    integer_ticks,
    look,
    require_columns,
    styled_axes,
)
from attnfield.theory.core.errors import AttnfieldError

_METRICS = {
    "cosine": "Centred cosine",
    "corrected_cosine": "Centred cosine, corrected for sampling noise",
    "relative_error": "Relative error",
}
_TERMS = {
    "covariance": "attention–value covariance",
    "jensen": "Jensen gap of norm and MLP",
    "pooling": "pooling of rare types",
    "carried": "carried from earlier layers",
}
_RUNGS = {
    "centroid": "centroid: no contexts",
    "independent": "independent tokens",
    "markov": "Markov chain of classes",
    "closure": "closure: with repetition",
    "ensemble": "ensemble: real contexts",
    "remeasured": "remeasured: real attention",
}
# An error of ten times the centroid itself has diverged; how far no longer matters.
_DIVERGED = 10.0


def plot_rollout(frame: pd.DataFrame, ax: Axes | None = None, metric: str = "cosine") -> Axes:
    """A rollout's scores by layer, one line a predictor.

    Args:
        frame: with the columns predictor, layer and `metric`, and any interval of the last.
        ax: where to draw. By default, a new figure.
        metric: cosine, corrected_cosine or relative_error.
    """
    if metric not in _METRICS:
        raise AttnfieldError(f"metric must be one of {', '.join(_METRICS)}, not {metric!r}")
    require_columns(frame, "predictor", "layer", metric)
    ax = styled_axes(ax, "Layer (blocks applied)", _METRICS[metric])
    for index, (name, rows) in enumerate(in_order(frame, "predictor")):
        suffix = "" if (np.abs(finite(rows[metric])) <= _DIVERGED).all() else " (diverges)"
        label = plain_label(name) + suffix
        draw_series(ax, rows, "layer", metric, name, index, label=label, zorder=3 - index / 10)
    values = finite(frame[metric])
    values = values[np.abs(values) <= _DIVERGED]
    if metric != "relative_error":
        lowest = max(values.min(initial=0.9), -1)
        ax.set_ylim(lowest - 0.08 * (1 - lowest), 1 + 0.02 * (1 - lowest))
    else:
        values = values[values > 0] if (values > 0).any() else np.ones(1)
        ax.set_ylim(max(values.min(), 1e-6 * values.max()) / 1.3, values.max() * 1.3)
        ax.set_yscale("log")
        plain_log_ticks(ax.yaxis)
    _finish_layers(ax, frame, columns=3)
    return ax


def plot_ladder(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """From no contexts to real ones: each rung's mean error, beside its middle and last cosines.

    Args:
        frame: a rollout's table, with the columns predictor, layer, cosine and relative_error.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "predictor", "layer", "cosine", "relative_error")
    ax = styled_axes(ax, "Relative error, mean over layers", "")
    names = [name for name in _RUNGS if (frame["predictor"] == name).any()]
    means = frame.groupby("predictor").mean(numeric_only=True).loc[names]
    lengths = value_bars(ax, means, "relative_error", [_RUNGS[name] for name in names])
    ax.barh(range(len(names)), lengths, 0.62, color=[look(name).color for name in names], alpha=0.8)
    cosines = frame.pivot(index="predictor", columns="layer", values="cosine")
    middle, last = cosines.columns[[(len(cosines.columns) - 1) // 2, -1]]
    right = 1.4 * ax.get_xlim()[1]
    ax.set(xlim=(0, right), ylim=(len(names) - 0.4, -1.1))
    note(ax, f"cosine at layers {middle}, {last}", (right, -0.75), (0, 0), ha="right")
    for row, name in enumerate(names):
        text = f"{cosines.loc[name, middle]:.3f}, {cosines.loc[name, last]:.3f}"
        note(ax, text, (right, row), (0, 0), ha="right")
    return ax


def plot_error_budget(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The size of each term of the rollout's error.

    Args:
        frame: with the columns layer, term and size, and any interval of the size.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "layer", "term", "size")
    ax = styled_axes(ax, "Layer (blocks applied)", "Norm relative to the centroid's")
    for index, (name, rows) in enumerate(in_order(frame, "term")):
        draw_series(
            ax, rows, "layer", "size", name, index, label=plain_label(_TERMS.get(name, name))
        )
    ax.set_ylim(0, 1.15 * ceiling(frame["size"], factor=_DIVERGED))
    _finish_layers(ax, frame, columns=2)
    return ax


def _finish_layers(ax: Axes, frame: pd.DataFrame, columns: int) -> None:
    ax.set_xlim(frame["layer"].min() - 0.5, frame["layer"].max() + 0.5)
    integer_ticks(ax)
    add_legend(ax, columns=columns)


def plot_geometry(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Measured centroids, each joined to its predictions.

    Args:
        frame: with the columns token, source, x and y, as from `Rollout.geometry`.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "token", "source", "x", "y")
    ax = styled_axes(ax, "First principal axis", "Second principal axis", grid=False)
    frame = frame.assign(x=without_outliers(frame["x"], 100), y=without_outliers(frame["y"], 100))
    # Two token ids can decode to the same text: pair those in order of appearance.
    frame["repeat"] = frame.groupby(["source", "token"]).cumcount().to_numpy()
    measured = frame[frame["source"] == "measured"]
    for index, (name, rows) in enumerate(in_order(frame, "source")):
        color, marker, _ = look(name, index)
        label = plain_label(name) + (
            " (some off scale)" if rows[["x", "y"]].isna().any(axis=None) else ""
        )
        ax.scatter(
            rows["x"],
            rows["y"],
            16,
            color,
            marker=marker,
            linewidths=0,
            label=label,
            zorder=4 - index / 10,
        )
        if name != "measured":
            pairs = rows.merge(measured, on=["token", "repeat"], suffixes=("", "_measured"))
            joins = pairs[["x", "y", "x_measured", "y_measured"]].to_numpy().reshape(-1, 2, 2)
            ax.add_collection(LineCollection(joins, colors=color, linewidths=0.7, alpha=0.5))
    ax.margins(0.1)
    ax.set_aspect("equal", adjustable="datalim")
    labels = [token_label(token) for token in measured["token"]]
    label_points(ax, labels, measured[["x", "y"]], avoid=frame[["x", "y"]])
    add_legend(ax)
    return ax
