"""A user's synthetic experiment: prediction and simulation side by side."""

from pathlib import Path
from typing import Any

lazy from matplotlib.axes import Axes

from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.studies.simulate.experiment import Experiment
from attnfield.studies.simulate.measures import checked_rows, measure_of
from attnfield.studies.simulate.spec import read_spec
from attnfield.theory.core.arguments import whole_number
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
lazy from attnfield.figures.simulation import plot_agreement, plot_phases, plot_sweep


class Simulation(Result):
    """Rows of `quantity`, `predicted`, `measured` and `standard_error`, after a column for each of
    the swept parameters that `meta["axes"]` lists."""

    def plot(self, ax: Axes | None = None, quantity: str | None = None) -> Axes:
        """One point's agreement, a sweep's curves, or for two parameters a phase diagram.

        Args:
            ax: where to draw. By default, a new figure.
            quantity: the only one to draw. By default, those that the sweep moves most.
        """
        frame, label, axes = self.to_frame(), self.meta["label"], self.meta["axes"]
        if quantity is not None:
            frame = frame[frame["quantity"] == quantity]
            if frame.empty:
                raise AttnfieldError(f"there is no quantity {quantity!r} in this result")
        if len(axes) == 2:
            return plot_phases(frame, ax, x=axes[0], y=axes[1], label=label)
        if axes:
            return plot_sweep(frame, ax, label=label, swept=self.meta["swept"], x=axes[0])
        return plot_agreement(frame, ax, label=label)


@entry_point
def simulate(
    spec: Path | str | dict[str, Any] | Experiment, *, seed: int | None = None
) -> Simulation:
    """Run an experiment. Every point of a sweep draws with one seed, so its curves are smooth.

    Args:
        spec: a TOML file, the same as a dict, or an `Experiment`.
        seed: in place of the spec's own.

    Examples:
        >>> head = {"parts": [{"kind": "lag-decay", "scale": 4}]}
        >>> spec = {"language": {"kind": "zipf", "types": 3}, "heads": [head], "windows": 256}
        >>> kernel = af.simulate(spec).to_frame()
        >>> bool(((kernel.measured - kernel.predicted).abs() < 5 * kernel.standard_error).all())
        True
    """
    experiment = spec if isinstance(spec, Experiment) else read_spec(spec)
    label = measure_of(experiment.measure).label
    seed = whole_number("seed", experiment.seed if seed is None else seed, low=0)
    rows, points = [], experiment.points()
    for point in track(points, "Simulating"):
        language, model, measure, windows, context = experiment.at(point, len(points))
        tokens = language.sample(windows, context, seed, model.architecture.start_token is not None)
        for row in checked_rows(measure(model, language, tokens)):
            if clashes := [name for name in point if row.get(name, point[name]) != point[name]]:
                raise AttnfieldError(f"the sweep and the measure both have a column {clashes[0]!r}")
            rows.append(point | row)
    axes = list(points[0])
    meta = {
        "measure": experiment.measure if isinstance(experiment.measure, str) else label,
        "label": label,
        "swept": experiment.swept if axes == ["strength"] else " and ".join(axes) or None,
        "axes": axes,
        **({"windows": windows} if "windows" not in axes else {}),
        **({"context": context} if "context" not in axes else {}),
        "seed": seed,
    }
    return Simulation(meta, rows)
