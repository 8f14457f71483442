"""Running sums of attention, laid out as a backend adds to them."""

from functools import partial

import torch
from torch import Tensor

from attnfield.theory.core import memory
from attnfield.theory.core.attention_sums import AttentionSums


class Accumulator:
    """`AttentionSums` in float64: 8·H·(C² + 4·rows + 3·T) bytes, whatever the corpus.

    Only a backend touches the tables. `pair` holds a table [C, C, heads] for each `group` of heads
    in turn, so that a pair of positions touches one short run of memory.
    """

    def __init__(
        self, heads: int, rows: int, classes: int, context: int, device: torch.device, group: int
    ):
        self.heads, self.classes, self.group = heads, classes, group
        zeros = partial(memory.zeros, dtype=torch.float64, device=device)
        self.pair = zeros(heads * classes**2)
        self.offset, self.start_by_position = zeros(heads, 2 * context - 1), zeros(heads, context)
        self.received, self.own, self.start, self.copies = (zeros(heads, rows) for _ in range(4))

    @property
    def groups(self) -> list[Tensor]:
        """Views of `pair`, each [C, C, heads]."""
        parts = self.pair.split(self.group * self.classes**2)
        return [part.view(self.classes, self.classes, -1) for part in parts]

    @property
    def margins(self) -> list[Tensor]:
        """The tables after `pair`, in the order of `AttentionSums`."""
        return [
            self.offset,
            self.received,
            self.own,
            self.start,
            self.start_by_position,
            self.copies,
        ]

    def state(self) -> list[Tensor]:
        """Views of everything, whose shapes and order are the same under every backend."""
        return [*(*group.unbind(2) for group in self.groups), *self.margins]

    def sums(self, dtype: torch.dtype) -> AttentionSums:
        """With `pair` as a new table of `dtype`."""
        classes, device = self.classes, self.pair.device
        pair = memory.zeros(self.heads, classes, classes, dtype=dtype, device=device)
        for source, target in zip(self.groups, pair.split(self.group), strict=True):
            for rows in memory.cache_sized(classes, source[0].nbytes, device):
                target[:, rows] = source[rows].permute(2, 0, 1)
        return AttentionSums(pair, *self.margins)
