"""Test a ranking of heads by substitution: are they needed, and are they enough?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from matplotlib.axes import Axes

from attnfield.inputs.heads import Group, choose
from attnfield.inputs.places import Place
from attnfield.inputs.prompts import prompts_meta
from attnfield.inputs.readout import Readout
from attnfield.result import Result, interval_columns
from attnfield.studies.substitution.trials import on_prompts
from attnfield.theory.analysis.metrics import Noise, jackknife_terms, margin, mean_interval
from attnfield.theory.analysis.substitution import Mode, require_mode
from attnfield.theory.core import limits
lazy from attnfield.figures.circuits import plot_curves

type Head = tuple[int, int]
_MOST_DRAWS = 1000


@dataclass(repr=False)
class Curves(Result):
    """Rows: curve ("removed" or "kept"), ranking ("top" or "random"), the number of heads, and
    the metric. Its 95% interval is over prompts, and for random heads over their draws too."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The metric as heads are removed or kept.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_curves(self.to_frame(), ax)


def substitution_curves(
    readout: Readout,
    ranked: Sequence[Head],
    counts: Sequence[int] | None,
    mode: Mode,
    places: Sequence[Place] | None,
    draws: int,
    seed: int,
) -> Curves:
    """See `Attribution.curves`."""
    require_mode(mode, with_contrast=True)
    limits.counted("draws", draws, _MOST_DRAWS, least=2)
    if counts is None:
        counts = [2**n for n in range(len(ranked).bit_length())]
    given = (limits.counted("counts", n, len(ranked), 0) for n in limits.indices("counts", counts))
    counts = sorted({0, *given, len(ranked)})
    rng = np.random.default_rng(limits.counted("--seed", seed, limits.SEED, least=0))
    orders = [ranked, *([ranked[n] for n in rng.permutation(len(ranked))] for _ in range(draws))]
    replaced = [
        frozenset(order[:count] if curve == "removed" else order[count:])
        for curve in ("removed", "kept")
        for count in counts
        for order in orders
    ]
    distinct = {heads: index for index, heads in enumerate(dict.fromkeys(replaced))}
    field = readout.bound.field.mean_field
    trials = [[choose(field, Group(list(heads)), mode, places)] for heads in distinct]
    intact, *found = on_prompts(readout, trials)[0]
    metrics = np.stack([found[distinct[heads]] for heads in replaced])
    metrics = metrics.reshape(2, len(counts), len(orders), -1)
    intervals = {"top": mean_interval(metrics[:, :, 0]), "random": _over_both(metrics[:, :, 1:])}
    rows = [
        {
            "curve": curve,
            "ranking": ranking,
            "heads": count,
            **interval_columns("metric", interval, (c, n)),
        }
        for c, curve in enumerate(("removed", "kept"))
        for ranking, interval in intervals.items()
        for n, count in enumerate(counts)
    ]
    meta = {**prompts_meta(readout.bound, readout.examples), "metric": readout.name, "mode": mode}
    return Curves(
        {**meta, "intact_metric": float(intact.mean()), "draws": draws, "seed": seed}, rows
    )


def _over_both(metrics: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean over [..., draws, prompts], with the ends of an interval that allows for both."""
    mean, sources = metrics.mean((-2, -1)), []
    for means in (metrics.mean(-1), metrics.mean(-2)):
        left_out = (means.sum(-1, keepdims=True) - means) / max(1, means.shape[-1] - 1)
        sources.append(Noise.of(jackknife_terms(left_out)))
    half = margin(*sources)
    return mean, mean - half, mean + half
