"""The loss with and without the mean field in place, over training."""

import pandas as pd
from matplotlib.axes import Axes

from attnfield.figures.scales import is_log_spaced, without_outliers
from attnfield.figures.style import (
    GREEN,
    GREY,
    add_legend,
    draw_series,
    finite,
    require_columns,
    styled_axes,
)

_LOSSES = {
    "loss": ("intact", "intact model"),
    "context_loss": ("context", "context mean field"),
    "corpus_loss": ("corpus", "corpus mean field"),
}


def plot_training(frame: pd.DataFrame, ax: Axes | None = None, onset: float | None = None) -> Axes:
    """The three losses, and the induction score on a second axis.

    Args:
        frame: with the columns step, loss, corpus_loss, context_loss and induction_score, and any
            intervals of the losses.
        ax: where to draw. By default, a new figure.
        onset: a step to mark with a line.
    """
    require_columns(frame, "step", *_LOSSES, "induction_score")
    ax = styled_axes(ax, "Training step", "Loss (nats per token)")
    frame = frame.sort_values("step")
    losses = [column for column in frame.columns if column.startswith(tuple(_LOSSES))]
    frame[losses] = without_outliers(frame[losses], factor=100)
    for column, (mode, label) in _LOSSES.items():
        label += " (some off scale)" if frame[column].isna().any() else ""
        draw_series(ax, frame, "step", column, mode, label=label, markevery=1 + len(frame) // 30)
    if is_log_spaced(frame["step"]):
        ax.set_xscale("symlog", linthresh=frame["step"][frame["step"] > 0].min(), linscale=0.4)
    if onset is not None:
        ax.axvline(
            onset,
            color=GREY,
            linewidth=1,
            linestyle="--",
            label=f"onset of induction (step {onset:g})",
        )

    right = styled_axes(ax.twinx(), "", "Induction score", grid=False)
    right.spines["right"].set(visible=True, color=GREEN)
    right.yaxis.label.set_color(GREEN)
    right.tick_params(axis="y", colors=GREEN)
    score = finite(frame["induction_score"])
    right.plot(frame["step"], score, color=GREEN, linestyle=":", label="induction score (right)")
    add_legend(ax, [*ax.get_legend_handles_labels()[0], *right.lines], columns=2)
    return ax
