"""A field read without its model: a row for each head, and a kernel's spectrum."""

import math
from dataclasses import dataclass
from typing import Any

lazy from matplotlib.axes import Axes

from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.theory.analysis import head_profiles
from attnfield.theory.core import limits
from attnfield.theory.field.placed import gathered
lazy from attnfield.fields.field import Field
lazy from attnfield.figures.deviation import plot_head_map
lazy from attnfield.figures.fields import plot_spectrum

_MOST_PAIRS = 1000
_MAIN_SHARE, _SINK_SHARE, _LEAST_MASS = 0.5, 0.8, 0.05
_COPY_SHARE, _COPY_LIFT = 0.15, 5.0


@dataclass(repr=False)
class HeadTable(Result):
    """Rows: layer, head, role, the mean mass on `start`, `itself`, `previous` and `copies`, and
    reach, explained and pairs."""

    def plot(self, ax: Axes | None = None, value: str = "previous") -> Axes:
        """A layer × head map.

        Args:
            ax: where to draw. By default, a new figure.
            value: the column to show.
        """
        return plot_head_map(self.to_frame(), ax, value)


@dataclass(repr=False)
class Spectrum(Result):
    """Rows: rank, an eigenvalue's modulus, real and imaginary parts, and singular_value."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The moduli and the singular values by rank.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_spectrum(self.to_frame(), ax)


@entry_point
def head_table(field: Field, pairs: int) -> HeadTable:
    """See `Field.heads`."""
    pairs = limits.counted("--pairs", pairs, _MOST_PAIRS, least=0)
    mean_field = gathered(field.mean_field)
    ids, rows = mean_field.types.ids.tolist(), []
    for layer, fitted in mean_field.layers.items():
        profiles = head_profiles.profiles(mean_field, layer)._asdict()
        by_chance = head_profiles.copy_mass(
            mean_field, head_profiles.uniform_kernel(mean_field, layer)
        )
        for head, strongest in enumerate(head_profiles.strongest_pairs(mean_field, layer, pairs)):
            mass = {name: float(by_head[head]) for name, by_head in profiles.items()}
            explained = None if fitted.explained is None else float(fitted.explained[head])
            named = [
                pair._asdict()
                | dict(zip(("query", "key"), field.labels([ids[n] for n in pair[:2]]), strict=True))
                for pair in strongest
            ]
            reach = None if math.isnan(mass["reach"]) else int(mass["reach"])
            place = {"layer": layer, "head": head, "role": _role(mass, float(by_chance))}
            rows.append(place | mass | {"reach": reach, "explained": explained, "pairs": named})
    return HeadTable(_origin(field), rows)


def _role(mass: dict[str, float], copies_by_chance: float) -> str | None:
    """A name for a head that does one thing with much of the mass that leaves the start.

    Most tokens have no earlier copy, so a duplicate-token head's mean mass on copies is modest.
    """
    rest = 1 - mass["start"]
    if mass["previous"] > max(_MAIN_SHARE * rest, _LEAST_MASS):
        return "previous-token"
    share = max(_COPY_SHARE, min(_COPY_LIFT * copies_by_chance, (1 + copies_by_chance) / 2))
    if mass["copies"] > max(share * (rest - mass["itself"]), _LEAST_MASS):
        return "duplicate-token"
    if mass["start"] > _SINK_SHARE:
        return "start"
    return "self" if mass["itself"] > _MAIN_SHARE * rest else None


@entry_point
def kernel_spectrum(field: Field, layer: int, head: int) -> Spectrum:
    """See `Field.spectrum`."""
    field.mean_field.require_head(layer, head)
    values, singular = head_profiles.spectrum(gathered(field.mean_field), layer, head)
    rows = [
        {"rank": rank, "modulus": abs(z), "real": z.real, "imaginary": z.imag, "singular_value": s}
        for rank, (z, s) in enumerate(zip(values.tolist(), singular.tolist(), strict=True), 1)
    ]
    effective_rank = float(singular.square().sum() ** 2 / singular.pow(4).sum())
    meta = {"layer": layer, "head": head, "classes": len(rows), "effective_rank": effective_rank}
    return Spectrum(_origin(field) | meta, rows)


def _origin(field: Field) -> dict[str, Any]:
    return {key: field.meta[key] for key in ("model", "corpus", "tokens")}
