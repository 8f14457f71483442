"""Mean-field deviation: by head, split into its two terms, and against reliance on the context."""

from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import FuncNorm, LogNorm, Normalize

from attnfield.figures.labels import plain_label
from attnfield.figures.marks import add_colorbar, head_names, label_points, value_bars
from attnfield.figures.scales import ceiling, one_dominates, plain_log_ticks, without_outliers
from attnfield.figures.style import (
    GREY,
    INK,
    add_legend,
    finite,
    interval,
    look,
    require_columns,
    styled_axes,
)
from attnfield.theory.core.errors import AttnfieldError

_SCORE = "Deviation score (1 = ordinary text)"


def plot_head_map(frame: pd.DataFrame, ax: Axes | None = None, value: str = "score") -> Axes:
    """A layer × head map. Heads with no value are grey.

    Args:
        frame: with a row for each head, and the columns layer, head and `value`.
        ax: where to draw. By default, a new figure.
        value: the column to show.
    """
    require_columns(frame, "layer", "head", value)
    if frame.duplicated(["layer", "head"]).any():
        raise AttnfieldError("a head map takes one row for each head")
    ax = styled_axes(ax, "Head", "Layer", grid=False)
    table = frame.pivot(index="layer", columns="head", values=value)
    cells = table.to_numpy(dtype=float)
    reach = ceiling(cells, factor=1e4)
    norm: Normalize
    if value == "score":
        # A ratio: half and double lie equally far from the neutral colour.
        reach = max(reach, 2)
        norm, colours, label = LogNorm(1 / reach, reach), "RdBu_r", _SCORE
    else:
        signed = bool((cells < -0.1 * reach).any())
        norm, colours = Normalize(-reach * signed, reach), "RdBu_r" if signed else "Blues"
        label = plain_label(value.replace("_", " ").capitalize())
        if one_dominates(np.abs(cells)):
            roots = (lambda x: np.sign(x) * np.sqrt(np.abs(x))), (lambda x: x * np.abs(x))
            norm, label = FuncNorm(roots, norm.vmin, norm.vmax), f"{label} (square-root scale)"
    shown = np.clip(cells, norm.vmin, norm.vmax)
    palette = colormaps[colours].with_extremes(bad=GREY)
    image = ax.imshow(shown, cmap=palette, norm=norm, aspect="auto", interpolation="none")
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        ticks = range(0, len(names), -(-len(names) // 16))
        axis.set_ticks(ticks, [str(names[tick]) for tick in ticks])
    bar = add_colorbar(ax, image, label, extend="max" if (cells > reach).any() else "neither")
    if value == "score":
        plain_log_ticks(bar.ax.yaxis)
    return ax


def plot_deviation_split(frame: pd.DataFrame, ax: Axes | None = None, top: int = 15) -> Axes:
    """The highest scores, each bar divided by the shares of routing and values.

    A share outside 0–1 is clipped. The axis is logarithmic where one head would take it.

    Args:
        frame: with the columns layer, head, score and routing, and any interval of the score.
        ax: where to draw. By default, a new figure.
        top: how many heads.
    """
    require_columns(frame, "layer", "head", "score", "routing")
    if top < 1:
        raise AttnfieldError(f"top must be at least 1, not {top}")
    ax = styled_axes(ax, _SCORE, "Head (layer.head)")
    heads = frame.sort_values("score", ascending=False, kind="stable").head(top)
    scores, share = finite(heads["score"]), np.clip(finite(heads["routing"]), 0, 1)
    start = min(1, scores[scores > 0].min() / 2) if one_dominates(scores) else 0
    ends = value_bars(ax, heads, "score", head_names(heads), start)
    # On either axis, a term has its share of the bar as drawn.
    joints = start * (ends / start) ** share if start else ends * share
    if start:
        ax.set_xlabel(f"{_SCORE}, log scale")
    rows = np.arange(len(heads))
    ax.barh(rows, joints - start, 0.7, start, color=look("routing").color, label="unusual routing")
    ax.barh(
        rows,
        ends - joints,
        0.7,
        joints,
        color=look("values").color,
        label="contextualised values",
    )
    ax.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    add_legend(ax)
    return ax


def plot_reliance(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Deviation against what the context saves, one line a probe, points labelled by level.

    Args:
        frame: with the columns probe, level, score and reliance, and any intervals of the last two.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "probe", "level", "score", "reliance")
    ax = styled_axes(ax, "Reliance on the context (nats saved)", _SCORE)
    frame = frame.assign(**{name: without_outliers(frame[name]) for name in ("reliance", "score")})
    frame = frame.dropna(subset=["reliance", "score"])
    # "capitalize, shuffled" is a control of "capitalize": the same colour, dashed and hollow.
    families = list(dict.fromkeys(str(probe).partition(",")[0] for probe in frame["probe"]))
    for probe, rows in frame.groupby("probe", sort=False):
        family, control, _ = str(probe).partition(",")
        color, marker, _ = look(family, families.index(family))
        rows = rows.sort_values("level")
        ax.plot(
            rows["reliance"],
            rows["score"],
            color=color,
            marker=marker,
            markersize=4.5,
            markerfacecolor="white" if control else color,
            linestyle="--" if control else "-",
            label=plain_label(probe),
        )
        across, up = (without_outliers(interval(rows, name)) for name in ("reliance", "score"))
        ax.hlines(rows["score"], across[0], across[1], color=color, linewidth=0.8, zorder=1)
        ax.vlines(rows["reliance"], up[0], up[1], color=color, linewidth=0.8, zorder=1)
    ax.axhline(1, color=INK, linewidth=0.8, linestyle=":")
    ax.margins(0.08)
    ax.set_xlabel(f"{ax.get_xlabel()}\nPoints are labelled by shots or by share repeated")
    points = frame[["reliance", "score"]]
    # A label at the end of an interval would read as a negative number.
    strokes = [*lines.get_segments() for lines in ax.findobj(LineCollection)]
    strokes += [
        np.array(pair) for line in ax.lines[:-1] for pair in pairwise(np.asarray(line.get_xydata()))
    ]
    inked = [np.linspace(stroke[0], stroke[1], 20) for stroke in strokes if len(stroke) == 2]
    label_points(
        ax, [f"{level:g}" for level in frame["level"]], points, np.vstack([points, *inked])
    )
    add_legend(ax, columns=2)
    return ax
