"""Prediction beside simulation, from a table of `predicted`, `measured` and `standard_error`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from attnfield.figures import style

ERROR_BARS = 2
MOST_SERIES = 6
_FEW_QUANTITIES = 8
_MEASURED = f"simulation ± {ERROR_BARS} s.e."


def plot_agreement(frame: pd.DataFrame, ax: Axes | None = None, *, label: str = "value") -> Axes:
    """Measured against predicted, with the diagonal on which they would agree.

    A few named quantities, or any that lack a prediction, are set out one by one instead.
    """
    style.require_columns(frame, "predicted", "measured", "standard_error")
    if "quantity" in frame and (len(frame) <= _FEW_QUANTITIES or frame["predicted"].isna().any()):
        return _plot_by_quantity(frame, ax, label)
    ax = style.styled_axes(ax, f"Predicted {label}", f"Measured {label}")
    predicted = style.finite(frame["predicted"])
    ends = [pd.Series(predicted).min(), pd.Series(predicted).max()]
    ax.plot(ends, ends, color=style.GREY, linewidth=1, label="agreement")
    _draw_measured(ax, frame, "predicted", style.Look(style.BLUE), _MEASURED)
    style.add_legend(ax)
    return ax


def plot_curve(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    x: str,
    xlabel: str,
    ylabel: str,
    log: bool = False,
) -> Axes:
    """The prediction as a line over the column `x`. With `log`, both axes are logarithmic."""
    style.require_columns(frame, x, "predicted", "measured", "standard_error")
    ax, frame = style.styled_axes(ax, xlabel, ylabel), frame.sort_values(x)
    line = style.finite(frame[x]), style.finite(frame["predicted"])
    ax.plot(*line, color=style.GREY, linewidth=1.2, label="prediction")
    _draw_measured(ax, frame, x, style.Look(style.BLUE), _MEASURED)
    style.add_legend(ax)
    if log:
        ax.set_xscale("log", nonpositive="mask")
        ax.set_yscale("log")
    return ax


def plot_sweep(
    frame: pd.DataFrame, ax: Axes | None = None, *, label: str = "value", swept: str = "strength"
) -> Axes:
    """Each `quantity` against `strength`: the prediction as a line, the simulation as points.

    Of many quantities, those that the sweep moves most are drawn.
    """
    style.require_columns(frame, "strength", "quantity", "predicted", "measured", "standard_error")
    groups = frame.sort_values("strength").groupby("quantity")
    moved = groups["measured"].max() - groups["measured"].min()
    shown = sorted(moved.nlargest(MOST_SERIES).index)
    if len(shown) < len(moved):
        label += f" ({len(shown)} of {len(moved)} shown)"
    ax = style.styled_axes(ax, swept, label)
    handles = [
        Line2D([], [], color=style.INK, label="prediction"),
        Line2D([], [], color=style.INK, marker="o", markersize=4, linestyle="", label=_MEASURED),
    ]
    for index, name in enumerate(shown):
        rows, look = groups.get_group(name), style.look("", index)
        ax.plot(rows["strength"], style.finite(rows["predicted"]), color=look.color, linewidth=1.2)
        _draw_measured(ax, rows, "strength", look)
        handles.append(Line2D([], [], markersize=4, label=name, **look._asdict()))
    style.add_legend(ax, handles)
    return ax


def _plot_by_quantity(frame: pd.DataFrame, ax: Axes | None, label: str) -> Axes:
    ax = style.styled_axes(ax, "", label)
    frame = frame.assign(place=range(len(frame)))
    ends = frame["place"] - 0.3, frame["place"] + 0.3
    ax.hlines(style.finite(frame["predicted"]), *ends, color=style.INK, label="prediction")
    _draw_measured(ax, frame, "place", style.Look(style.BLUE), _MEASURED)
    ax.set_xticks(frame["place"], frame["quantity"], rotation=45, ha="right")
    style.add_legend(ax)
    return ax


def _draw_measured(
    ax: Axes, frame: pd.DataFrame, x: str, look: style.Look, label: str | None = None
) -> None:
    measured, predicted = style.finite(frame["measured"]), np.abs(style.finite(frame["predicted"]))
    limit = 100 * max(1, np.nanmax(predicted)) if np.isfinite(predicted).any() else np.inf
    off_scale = np.abs(measured) > limit
    ax.errorbar(
        style.finite(frame[x]),
        np.where(off_scale, np.nan, measured),
        np.minimum(ERROR_BARS * style.finite(frame["standard_error"]), limit),
        color=look.color,
        marker=look.marker,
        markersize=4,
        linestyle="",
        elinewidth=1,
        label=f"{label} (some off scale)" if label and off_scale.any() else label,
    )
