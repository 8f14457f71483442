"""Prediction beside simulation, from a table of `predicted`, `measured` and `standard_error`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from attnfield.figures import style
from attnfield.figures.labels import plain_label, token_font
from attnfield.figures.marks import add_colorbar
from attnfield.figures.scales import is_log_spaced, plain_log_ticks

ERROR_BARS = 2
MOST_SERIES = 6
_FEW_QUANTITIES = 8
_MEASURED = f"simulation ± {ERROR_BARS} s.e."


def plot_agreement(frame: pd.DataFrame, ax: Axes | None = None, *, label: str = "value") -> Axes:
    """Measured against predicted, with the diagonal on which they would agree.

    A few named quantities, or any that lack a prediction, are set out one by one instead.

    Args:
        frame: with the columns predicted, measured and standard_error. It may have quantity.
        ax: where to draw. By default, a new figure.
        label: what is measured.
    """
    style.require_columns(frame, "predicted", "measured", "standard_error")
    label = plain_label(label)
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
    """The prediction as a line, and the simulation as points.

    Args:
        frame: with the columns `x`, predicted, measured and standard_error.
        ax: where to draw. By default, a new figure.
        x: the column along the x axis.
        xlabel: of that axis.
        ylabel: of the other.
        log: whether both axes are logarithmic.
    """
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
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    label: str = "value",
    swept: str = "strength",
    x: str = "strength",
) -> Axes:
    """Each `quantity` over a sweep: the prediction as a line, the simulation as points.

    Args:
        frame: of many quantities, those that the sweep moves most are drawn.
        ax: where to draw. By default, a new figure.
        label: of the y axis.
        swept: of the x axis.
        x: the swept column.
    """
    style.require_columns(frame, x, "quantity", "predicted", "measured", "standard_error")
    names = None
    if frame[x].dtype.kind not in "iuf":
        places, names = pd.factorize(frame[x])
        frame = frame.assign(**{x: places})
    groups = frame.sort_values(x).groupby("quantity")
    moved = groups["measured"].max() - groups["measured"].min()
    shown = sorted(moved.nlargest(MOST_SERIES).index)
    label = plain_label(label)
    if len(shown) < len(moved):
        label += f" ({len(shown)} of {len(moved)} shown)"
    ax = style.styled_axes(ax, plain_label(swept), label)
    if names is not None:
        ax.set_xticks(range(len(names)), [plain_label(name) for name in names])
    elif frame[x].min() > 0 and is_log_spaced(frame[x].drop_duplicates()):
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis)
    handles = [
        Line2D([], [], color=style.INK, label="prediction"),
        Line2D([], [], color=style.INK, marker="o", markersize=4, linestyle="", label=_MEASURED),
    ]
    for index, name in enumerate(shown):
        rows, look = groups.get_group(name), style.look("", index)
        ax.plot(rows[x], style.finite(rows["predicted"]), color=look.color, linewidth=1.2)
        _draw_measured(ax, rows, x, look)
        handles.append(Line2D([], [], markersize=4, label=plain_label(name), **look._asdict()))
    style.add_legend(ax, handles)
    return ax


def plot_phases(
    frame: pd.DataFrame, ax: Axes | None = None, *, x: str, y: str, label: str = "value"
) -> Axes:
    """A phase diagram: the simulation as colours, under the contours of both it and the prediction.

    Args:
        frame: of many quantities, the one that the sweep moves most is drawn.
        ax: where to draw. By default, a new figure.
        x: a swept column. Its values are set out evenly.
        y: the other.
        label: of the colours.
    """
    style.require_columns(frame, x, y, "quantity", "predicted", "measured")
    frame = frame.assign(**{name: style.finite(frame[name]) for name in ("predicted", "measured")})
    groups = frame.groupby("quantity")
    name = (groups["measured"].max() - groups["measured"].min()).fillna(0).idxmax()
    cells = groups.get_group(name).groupby([y, x])[["measured", "predicted"]].mean().unstack()
    ax = style.styled_axes(ax, plain_label(x), plain_label(y), grid=False)
    image = ax.imshow(cells["measured"], cmap="Blues", origin="lower", aspect="auto")
    add_colorbar(ax, image, plain_label(f"{label}: {name}"))
    for axis, values in ((ax.xaxis, cells["measured"].columns), (ax.yaxis, cells.index)):
        ticks = range(0, len(values), -(-len(values) // _FEW_QUANTITIES))
        shown = (f"{v:.3g}" if isinstance(v, float) else plain_label(v) for v in values[ticks])
        axis.set_ticks(ticks, list(shown))
    low, high, handles = *image.get_clim(), []
    if min(cells["measured"].shape) > 1 and low < high:
        for column, text, look in (
            ("predicted", "prediction", style.Look(style.VERMILION, "")),
            ("measured", "simulation", style.Look(style.INK, "", ":")),
        ):
            if cells[column].notna().any(axis=None):
                lines = {"colors": look.color, "linestyles": look.linestyle, "linewidths": 1.2}
                ax.contour(cells[column], np.linspace(low, high, 5)[1:-1], **lines)  # type: ignore[arg-type]
                handles.append(Line2D([], [], label=f"{text}, at the quarters", **look._asdict()))
    style.add_legend(ax, handles)
    return ax


def _plot_by_quantity(frame: pd.DataFrame, ax: Axes | None, label: str) -> Axes:
    ax = style.styled_axes(ax, "", label)
    frame = frame.assign(place=range(len(frame)))
    ends = frame["place"] - 0.3, frame["place"] + 0.3
    ax.hlines(style.finite(frame["predicted"]), *ends, color=style.INK, label="prediction")
    _draw_measured(ax, frame, "place", style.Look(style.BLUE), _MEASURED)
    names = [plain_label(name) for name in frame["quantity"]]
    ax.set_xticks(frame["place"], names, rotation=45, ha="right", **token_font())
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
