"""The one look of every figure: colours, axes, legends and intervals.

Everything is set on the artists, never in rcParams. The colours are Okabe and Ito's, and each
named series also has a marker and a dash, so that it survives printing in grey.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib import pyplot

from attnfield.figures.labels import plain_label, token_font
from attnfield.theory.core.errors import AttnfieldError

BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
SKY = "#56B4E9"
PINK = "#CC79A7"
INK = "#222222"
GREY = "#808080"
FAINT = "#E6E6E6"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PINK, SKY, INK, GREY)
MARKERS = ("o", "s", "^", "D", "v", "P", "X")

PANEL_SIZE = (5.6, 4.2)
LABEL_SIZE = 10
SMALL_SIZE = 8.5


class Look(NamedTuple):
    """How one series is drawn; `_asdict()` gives keywords for `Axes.plot`."""

    color: str
    marker: str = "o"
    linestyle: str = "-"


LOOKS = {
    # Rollout predictors, and theory against simulation.
    "measured": Look(INK),
    "remeasured": Look(INK, "o", ":"),
    "ensemble": Look(BLUE, "s"),
    "closure": Look(ORANGE, "P"),
    "markov": Look(SKY, "P", "-."),
    "independent": Look(GREY, "P", "-."),
    "centroid": Look(VERMILION, "^"),
    "cooccurrence": Look(GREEN, "D", "--"),
    "uniform": Look(GREY, "v", "--"),
    "permuted": Look(PINK, "X", "--"),
    # Substitution modes: `context` is the ensemble's kernel and `corpus` is the centroid's.
    "intact": Look(INK),
    "pattern": Look(SKY, "D"),
    "values": Look(ORANGE, "P"),
    "context": Look(BLUE, "s"),
    "corpus": Look(VERMILION, "^"),
    "mean": Look(PINK, "X"),
    "zero": Look(GREY, "v"),
    # Terms of the deviation (with `values`) and of the error budget.
    "routing": Look(BLUE),
    "covariance": Look(GREEN, "s"),
    "jensen": Look(ORANGE, "^"),
    "pooling": Look(PINK, "D"),
    "carried": Look(GREY, "o", "--"),
    # Function vectors.
    "zero-shot": Look(GREY),
    "few-shot": Look(INK),
    "deviation": Look(BLUE),
    "causal-mediation": Look(ORANGE),
    "random-heads": Look(PINK),
}


def look(name: str, index: int = 0) -> Look:
    """The fixed look of a known series, or else the `index`-th of the palette."""
    return LOOKS.get(name, Look(PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)]))


def in_order(frame: pd.DataFrame, column: str) -> list[tuple[str, pd.DataFrame]]:
    """The rows of each name in `column`: known names in the order of `LOOKS`, then the rest."""
    ranks = {name: rank for rank, name in enumerate(LOOKS)}
    groups = [(str(name), rows) for name, rows in frame.groupby(column, sort=False)]
    return sorted(groups, key=lambda group: ranks.get(group[0], len(ranks)))


def styled_axes(ax: Axes | None, xlabel: str, ylabel: str, *, grid: bool = True) -> Axes:
    """Style and label `ax`. Without one, make it through pyplot, so that a notebook shows it."""
    if ax is None:
        _, ax = pyplot.subplots(figsize=PANEL_SIZE, layout="constrained")
    ax.set_xlabel(xlabel, fontsize=LABEL_SIZE, color=INK)
    ax.set_ylabel(ylabel, fontsize=LABEL_SIZE, color=INK)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", labelsize=SMALL_SIZE, color=GREY, labelcolor=INK)
    ax.set_axisbelow(True)
    ax.grid(False)
    if grid:
        ax.grid(color=FAINT, linewidth=0.6)
    return ax


def add_legend(ax: Axes, handles: Sequence[Artist] | None = None, columns: int = 3) -> None:
    """Put the legend in rows under the x label, where it hides neither data nor a title."""
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    if not handles:
        return
    labels = ax.xaxis.get_tightbbox() or ax.bbox
    inches = (ax.bbox.y0 - labels.y0) / ax.figure.dpi
    legend = ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, -inches, ax.figure.dpi_scale_trans),
        ncols=columns,
        frameon=False,
        fontsize=SMALL_SIZE,
        borderaxespad=0.5,
        borderpad=0.2,
        columnspacing=1.2,
        labelspacing=0.3,
    )
    for text in legend.get_texts():
        text.set(**token_font())


def integer_ticks(ax: Axes) -> None:
    """Tick the x axis at whole numbers only, even when it spans a single one."""
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def require_columns(frame: pd.DataFrame, *columns: str) -> None:
    """Refuse a table that has no rows or lacks one of `columns`."""
    if missing := [column for column in columns if column not in frame.columns]:
        raise AttnfieldError(f"cannot plot a table without the columns {', '.join(missing)}")
    if frame.empty:
        raise AttnfieldError("cannot plot an empty table")


def finite(values: ArrayLike) -> NDArray[np.float64]:
    """`values` as floats, with NaN for what is infinite or would overflow an axis."""
    numbers = np.asarray(values, dtype=np.float64)
    return np.where(np.abs(numbers) < 1e100, numbers, np.nan)


def interval(frame: pd.DataFrame, column: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The `_low` and `_high` ends of `column`, NaN where the table has none."""
    absent = np.full(len(frame), np.nan)
    return finite(frame.get(f"{column}_low", absent)), finite(frame.get(f"{column}_high", absent))


def draw_series(
    ax: Axes, frame: pd.DataFrame, x: str, y: str, name: str, index: int = 0, **overrides: Any
) -> None:
    """Draw `y` against `x` in the look of `name`, with its interval as a band."""
    frame = frame.sort_values(x)
    style: dict[str, Any] = look(name, index)._asdict() | {
        "label": plain_label(name),
        "linewidth": 1.5,
        "markersize": 3.5,
        "markevery": max(1, len(frame) // 16),
    }
    (line,) = ax.plot(finite(frame[x]), finite(frame[y]), **style | overrides)
    low, high = interval(frame, y)
    ax.fill_between(finite(frame[x]), low, high, color=line.get_color(), alpha=0.18, linewidth=0)
