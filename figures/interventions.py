"""What happens to a model when its heads are replaced, or a function vector is added."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from attnfield.figures.labels import plain_label, token_font
from attnfield.figures.marks import head_names, note, value_bars
from attnfield.figures.scales import ceiling
from attnfield.figures.style import (
    GREY,
    INK,
    SMALL_SIZE,
    add_legend,
    finite,
    in_order,
    interval,
    look,
    require_columns,
    styled_axes,
)

_MODES = {
    "mean": "mean ablation",
    "zero": "zero ablation",
    "context": "context mean field",
    "corpus": "corpus mean field",
    "pattern": "mean-field pattern",
    "values": "mean values",
}
_SWEPT_HEADS = 20


def _mode_label(mode: str) -> str:
    return plain_label(_MODES.get(mode, mode))


def plot_substitution(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The loss under each replacement.

    Args:
        frame: with the columns mode and loss, and any interval of the loss.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "mode", "loss")
    ax = styled_axes(ax, "Loss (nats per token)", "Substitution")
    frame = pd.concat(rows for _, rows in in_order(frame, "mode"))
    modes = frame["mode"].tolist()
    names = ["none (intact)" if mode == "intact" else _mode_label(mode) for mode in modes]
    lengths = value_bars(ax, frame, "loss", names)
    colors = [look(mode, index).color for index, mode in enumerate(modes)]
    ax.barh(range(len(modes)), lengths, 0.65, color=colors, alpha=0.8)
    if "intact" in modes:
        ax.axvline(lengths[modes.index("intact")], color=INK, linewidth=0.8, linestyle=":")
    return ax


def plot_head_sweep(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The cost of replacing one head at a time, for the 20 heads where any mode costs most.

    Args:
        frame: with the columns layer, head, mode and loss_increase, and any interval of the last.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "layer", "head", "mode", "loss_increase")
    frame = frame.assign(name=head_names(frame))
    spans = frame.groupby("name", sort=False)["loss_increase"].agg(["min", "max"])
    shown = spans.sort_values("max", ascending=False, kind="stable").head(_SWEPT_HEADS)
    which = f": the {len(shown)} costliest of {len(spans)}" if len(shown) < len(spans) else ""
    ax = styled_axes(ax, f"Head replaced{which}", "Loss increase (nats per token)")
    frame = frame[frame["name"].isin(shown.index)]
    top = ceiling(frame["loss_increase"])
    limits = (-top, 1.5 * top)
    modes = in_order(frame, "mode")
    for index, (mode, rows) in enumerate(modes):
        color, marker, _ = look(mode, index)
        x = shown.index.get_indexer(rows["name"]) + 0.5 * ((index + 0.5) / len(modes) - 0.5)
        y = np.clip(rows["loss_increase"].to_numpy(dtype=float), *limits)
        label = _mode_label(mode) + (" (some off scale)" if (y > top).any() else "")
        ax.plot(x, y, color=color, marker=marker, markersize=4.5, linestyle="", label=label)
        low, high = np.clip(interval(rows, "loss_increase"), *limits)
        ax.vlines(x, low, high, color=color, linewidth=1)
    # Costs span decades and can be negative, so the scale is linear only near zero.
    linear = 10 ** np.floor(np.log10(top) - 1.5)
    ax.set_yscale("symlog", linthresh=linear, linscale=0.6, subs=range(2, 10))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.axhline(0, color=INK, linewidth=0.8, linestyle=":")
    for column in range(0, len(shown), 2):
        ax.axvspan(column - 0.5, column + 0.5, color=GREY, alpha=0.07, linewidth=0)
    ax.set_xticks(range(len(shown)), shown.index, rotation=90)
    ax.set_xlim(-0.5, len(shown) - 0.5)
    ax.grid(False, axis="x")
    add_legend(ax)
    return ax


def plot_function_vectors(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Accuracy by method, with the seconds that each took written above its bar.

    Args:
        frame: with the columns method and accuracy. It may have the accuracy's interval, seconds
            and, for grouped bars, task.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "method", "accuracy")
    grouped = "task" in frame.columns
    ax = styled_axes(ax, "Task" if grouped else "Method", "Accuracy")
    methods = in_order(frame, "method")
    groups = pd.Index(frame["task"].unique() if grouped else [name for name, _ in methods])
    width = 0.84 / len(methods) if grouped else 0.65
    upright = grouped and len(frame) > 10
    for index, (method, rows) in enumerate(methods):
        shift = width * (index - (len(methods) - 1) / 2) if grouped else 0.0
        x = groups.get_indexer(rows["task" if grouped else "method"]) + shift
        accuracy = np.clip(finite(rows["accuracy"]), 0, 1)
        low, high = np.clip(interval(rows, "accuracy"), 0, 1)
        color = look(method, index).color
        ax.bar(x, accuracy, 0.92 * width, color=color, alpha=0.8, label=plain_label(method))
        ax.vlines(x, low, high, color=INK, linewidth=1.2)
        for at, end, seconds in zip(
            x, np.fmax(accuracy, high), rows.get("seconds", []), strict=False
        ):
            if 0 < seconds < np.inf:
                text = f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
                note(ax, text, (at, end), (0, 3), ha="center", va="bottom", rotation=90 * upright)
    names = [plain_label(name) for name in groups]
    if not grouped or len(groups) > 4:
        names = [name.replace("-", "-\n") if len(name) > 10 else name for name in names]
    ax.set_xticks(range(len(groups)), names, fontsize=SMALL_SIZE, **token_font())
    ax.set_yticks(np.linspace(0, 1, 6))
    ax.set_ylim(0, 1.17 if upright else 1.08)
    ax.grid(False, axis="x")
    if grouped:
        add_legend(ax)
    return ax
