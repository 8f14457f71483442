"""Tokens as interacting particles."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.patches import Circle

from attnfield.figures.marks import add_colorbar
from attnfield.figures.scales import is_log_spaced
from attnfield.figures.style import (
    GREY,
    INK,
    VERMILION,
    add_legend,
    finite,
    require_columns,
    styled_axes,
)


def plot_trajectories(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Paths on the unit sphere, seen from above where they end; the far side is faint.

    Args:
        frame: with the columns particle, time, x, y and z.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "particle", "time", "x", "y", "z")
    ax = styled_axes(
        ax, "First axis of the projection", "Second axis of the projection", grid=False
    )
    particles = frame.sort_values("time").groupby("particle")
    paths = [finite(rows[["x", "y", "z", "time"]]) for _, rows in particles]
    starts, ends = (np.array([path[at, :3] for path in paths]) for at in (0, -1))
    view = _view_from(np.nansum(ends, axis=0))
    steps = np.concatenate([np.stack([path[:-1], path[1:]], axis=1) for path in paths])
    seen = steps[..., :3] @ view
    norm = Normalize(frame["time"].min(), frame["time"].max())
    ax.add_patch(Circle((0, 0), 1, facecolor="#F7F7F7", edgecolor=GREY, linewidth=0.8))
    near = seen[:, 0, 2] >= 0
    for side, alpha in ((~near, 0.25), (near, 1.0)):
        lines = LineCollection(
            list(seen[side, :, :2]), cmap="viridis", norm=norm, linewidths=1.1, alpha=alpha
        )
        lines.set_array(steps[side, 0, 3])
        ax.add_collection(lines)
    for points, size, face, label in ((starts, 14, "white", "start"), (ends, 30, VERMILION, "end")):
        x, y, depth = (points @ view).T
        ax.scatter(
            x,
            y,
            size,
            face,
            edgecolors=[INK if d >= 0 else GREY for d in depth],
            linewidths=0.7,
            label=label,
            zorder=3,
        )
    ax.set(
        xlim=(-1.06, 1.06), ylim=(-1.06, 1.06), aspect="equal", xticks=[-1, 0, 1], yticks=[-1, 0, 1]
    )
    add_colorbar(ax, lines, "Time")
    add_legend(ax)
    return ax


def _view_from(direction: np.ndarray) -> np.ndarray:
    """An orthonormal basis, as columns, whose last points along `direction`."""
    basis, _ = np.linalg.qr(np.column_stack([direction, np.eye(3)]))
    return basis[:, ::-1] * (1 if basis[:, 0] @ direction >= 0 else -1)


def plot_phase_diagram(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The share of tokens clustered, and the time that theory predicts for it.

    Args:
        frame: with the columns beta, time and clustered on a grid, and boundary, which may be
            infinite.
        ax: where to draw. By default, a new figure.
    """
    require_columns(frame, "beta", "time", "clustered", "boundary")
    ax = styled_axes(ax, "Time", "Inverse temperature β", grid=False)
    table = frame.pivot_table(index="beta", columns="time", values="clustered", dropna=False)
    colours = colormaps["Blues"].with_extremes(bad=GREY)
    mesh = ax.pcolormesh(
        table.columns,
        table.index,
        finite(table),
        cmap=colours,
        vmin=0,
        vmax=1,
        shading="nearest",
        rasterized=True,
    )
    times = table.columns
    if is_log_spaced(times):
        ax.set_xscale("symlog", linthresh=times[times > 0].min(), linscale=0.3)
    if len(times) > 1:
        ax.set_xlim(times.min(), times.max())
    ax.autoscale_view()
    ax.set_autoscale_on(False)
    boundary = frame.groupby("beta")["boundary"].first()
    ax.plot(
        finite(boundary),
        boundary.index,
        color=VERMILION,
        linewidth=2,
        label="predicted clustering time",
    )
    add_colorbar(ax, mesh, "Share clustered")
    add_legend(ax)
    return ax
