"""A coarse copy of the attention sums after each stretch of the text, for the kernel's noise.

Nothing is added to the model's pass: a few of the running sums are read where a stretch ends.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.type_table import TypeTable
from attnfield.theory.core.windows import WindowRange, batches
from attnfield.theory.field.kernel_noise import KernelNoise, coarse_classes, lag_bands

if TYPE_CHECKING:
    from attnfield.theory.backends.accumulator import Accumulator

STRETCHES = 8


class StretchSums:
    """Every table holds the sums from the beginning of the text to the end of each stretch."""

    def __init__(
        self, types: TypeTable, counts: Tensor, attention: Mapping[int, Accumulator], context: int
    ):
        """`counts` [S] and `attention` are the fit's running sums, which this only reads."""
        self._running_counts, self._attention = counts, attention
        self._leading, self._places = coarse_classes(types)
        self._text = slice(int(types.has_start), None)
        self._place_of_row = self._places[types.class_of_row[: types.seen]][self._text]
        self._bands = lag_bands(context).to(counts.device)
        size, zeros = len(self._leading) + 1, self._bands.new_zeros
        self.counts = zeros(STRETCHES, size)
        self.by_class = {n: zeros(STRETCHES, a.heads, size, size + 2) for n, a in attention.items()}
        self.by_lag = {
            n: zeros(STRETCHES, a.heads, self._bands.shape[1]) for n, a in attention.items()
        }

    def state(self) -> list[Tensor]:
        """Sums, so the shards of a fit add."""
        return [self.counts, *self.by_class.values(), *self.by_lag.values()]

    def noise(self, layer: int, dtype: torch.dtype) -> KernelNoise:
        by_class = _variance(self.by_class[layer], self.counts[:, None, :, None])
        by_lag = _variance(self.by_lag[layer], self.counts.sum(1)[:, None, None])
        return KernelNoise(by_class.to(dtype), by_lag.to(dtype))

    def record(self, stretch: int) -> None:
        """Take the running sums as those at the end of `stretch`."""
        self.counts[stretch] = self._by_place(self._running_counts.double()[None])[0]
        for layer, sums in self._attention.items():
            table = self.by_class[layer][stretch].zero_()
            leading = self._leading.to(sums.own.device)
            rows = torch.stack([head[leading] for head in sums.state()[: sums.heads]])
            table[:, :-1].index_add_(2, self._places, rows.to(table))
            table[:, -1, :-2] = self._by_place(sums.received) - table[:, :-1, :-2].sum(1)
            table[..., -2], table[..., -1] = self._by_place(sums.own), self._by_place(sums.start)
            self.by_lag[layer][stretch] = sums.offset.to(table) @ self._bands

    def _by_place(self, by_type: Tensor) -> Tensor:
        """[H, S] -> [H, Q + 1], without the start type."""
        pooled = self.counts.new_zeros(len(by_type), self.counts.shape[1])
        return pooled.index_add_(1, self._place_of_row, by_type[:, self._text].to(pooled))


def remaining_batches(
    own: WindowRange, done: int, tokens: int, stretches: StretchSums | None
) -> Iterator[Tensor]:
    """A shard's batches, none of which spans two stretches. Add each before taking the next.

    Args:
        own: the shard's windows.
        done: how many of them were added before.
        tokens: about how many a batch holds.
        stretches: is told where each stretch ends.
    """
    count = STRETCHES if stretches else 0
    ends = [len(own.source) * (n + 1) // count - own.first for n in range(count)]
    ends = [min(max(end, 0), len(own)) - done for end in ends]

    def record(added: int) -> None:
        for stretch, end in enumerate(ends):
            if stretches and end == added:
                stretches.record(stretch)

    record(added := 0)
    for batch in batches(WindowRange(own, done, len(own)), tokens, "Measuring attention", ends):
        yield batch
        record(added := added + len(batch))


def _variance(running_mass: Tensor, running_count: Tensor) -> Tensor:
    """Of Σ mass / Σ count, with the stretches as independent draws."""
    mass, count = (sums.diff(dim=0, prepend=0 * sums[:1]) for sums in (running_mass, running_count))
    shares = ratio(count, running_count[-1])
    spread = (mass - shares * running_mass[-1]).square().sum(0)
    return ratio(spread, running_count[-1].square() * (1 - shares.square().sum(0)))
