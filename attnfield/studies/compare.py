"""Which heads differ between two fields: two corpora, two checkpoints, a base and a tuned model."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
lazy from matplotlib.axes import Axes

from attnfield.fields.binding import FieldLike
from attnfield.fields.field import Field, load
from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.theory.analysis import field_distance, head_profiles
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.ratio import ratio
from attnfield.theory.field.placed import gathered
lazy from attnfield.figures.deviation import plot_head_map

_LEAST_NOISE = 64 * torch.finfo(torch.float32).eps
"""A head that no text moves still differs by rounding."""
_CHANGES = ("start", "itself", "previous", "copies")


@dataclass(repr=False)
class Comparison(Result):
    """Rows, with the most changed head first: layer, head, distance, noise, their ratio, lag_share,
    and the change in the mass on the start, itself, the previous token and copies."""

    def top(self, count: int = 10) -> list[dict[str, Any]]:
        """The rows of the heads that differ most.

        Args:
            count: how many.
        """
        return self.rows[:count]

    def plot(self, ax: Axes | None = None, value: str | None = None) -> Axes:
        """A layer × head map.

        Args:
            ax: where to draw. By default, a new figure.
            value: the column to show. By default, the one that ranks the heads.
        """
        return plot_head_map(self.to_frame(), ax, value or self.meta["ranked_by"])


@entry_point
def compare(field: FieldLike, other: FieldLike) -> Comparison:
    """Rank heads by how far their mean attention differs, over how far noise would move it.

    The noise is the root-mean-square distance between fits to two parts of one corpus, as large as
    these two texts. So a `ratio` near 1 is no change. No model is run. The classes may differ.

    Args:
        field: a `Field`, or its file.
        other: one with as many heads, the same token ids and windows as long.

    Examples:
        >>> other = af.fit("EleutherAI/pythia-14m", held_out, context=128, max_tokens=8000)
        >>> af.compare(field, other).top(1)[0]["ratio"] < 5  # one kind of text, so little but noise
        True
    """
    field, other = (side if isinstance(side, Field) else load(side) for side in (field, other))
    one, two = gathered(field.mean_field), gathered(other.mean_field)
    layers = _shared_layers(field, other)
    blocks, rows = field_distance.shared_blocks(one, two), []
    for layer in layers:
        found = field_distance.distances(one, two, layer, blocks)
        squared, noise = found.by_class + found.by_lag, found.noise.sqrt().clamp_min(_LEAST_NOISE)
        before, after = (head_profiles.profiles(side, layer) for side in (one, two))
        columns = {
            "distance": squared.sqrt(),
            "noise": noise,
            "ratio": squared.sqrt() / noise,
            "lag_share": ratio(found.by_lag, squared),
            **{f"{n}_change": getattr(after, n) - getattr(before, n) for n in _CHANGES},
        }
        rows += [
            {"layer": layer, "head": head, **{n: float(c[head]) for n, c in columns.items()}}
            for head in range(len(squared))
        ]
    ranked_by = "distance" if math.isnan(rows[0]["noise"]) else "ratio"
    if ranked_by == "distance":
        logging.getLogger("attnfield").warning(
            "attnfield 0.2 or older fitted both fields, so neither holds its sampling noise, and "
            "heads are ranked by distance alone: fit one again"
        )
    meta = {
        prefix + key: side.meta[key]
        for prefix, side in (("", field), ("other_", other))
        for key in ("model", "corpus", "tokens")
    }
    rows.sort(key=lambda row: -row[ranked_by])
    return Comparison(meta | {"blocks": blocks.size, "ranked_by": ranked_by}, rows)


def _shared_layers(field: Field, other: Field) -> list[int]:
    one, two = field.mean_field, other.mean_field
    for name, sizes in {
        "heads in a layer": (one.architecture.heads, two.architecture.heads),
        "token ids": (one.architecture.vocabulary, two.architecture.vocabulary),
        "positions in a window (--context)": (one.context, two.context),
    }.items():
        if sizes[0] != sizes[1]:
            raise AttnfieldError(
                f"the fields cannot be compared: they have {sizes[0]:,} and {sizes[1]:,} {name}"
            )
    if len({side.meta["tokenizer_fingerprint"] for side in (field, other)} - {None}) > 1:
        raise AttnfieldError("the fields cannot be compared: their tokenizers differ")
    if not (layers := [layer for layer in one.layers if layer in two.layers]):
        raise AttnfieldError("the fields cannot be compared: no layer was fitted in both")
    return layers
