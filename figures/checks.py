"""How much of its tolerance each check used."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
lazy from matplotlib import pyplot

from attnfield.figures import style
from attnfield.figures.labels import plain_label, token_font

_INCHES_PER_CHECK = 0.19
_FULL_SCALE = 1.5
_LONGEST_NAME = 100


def plot_checks(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """How much of its tolerance each check used. NaNs and those off the scale are at its end.

    Args:
        frame: with the columns check, predicted, measured, tolerance and passed.
        ax: where to draw. By default, a new figure.
    """
    style.require_columns(frame, "check", "predicted", "measured", "tolerance", "passed")
    if ax is None:
        size = 7.5, 1 + _INCHES_PER_CHECK * len(frame)
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    style.styled_axes(ax, "|measured − predicted| / tolerance", "")
    error = (frame["measured"] - frame["predicted"]).abs()
    used = np.fmin((error / frame["tolerance"]).where(error != 0, 0), _FULL_SCALE)
    colours = np.where(frame["passed"], style.BLUE, style.VERMILION)
    ax.scatter(used, range(len(frame)), c=colours.tolist(), s=16, clip_on=False, zorder=3)
    ax.axvline(1, color=style.INK, linewidth=1)
    names = [plain_label(name, _LONGEST_NAME) for name in frame["check"]]
    ax.set_yticks(range(len(frame)), names, **token_font())
    ax.set(xlim=(0, _FULL_SCALE), ylim=(len(frame) - 0.5, -0.5))
    return ax
