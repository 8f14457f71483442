"""The one accumulator. Tiles from a transformer, the simulator or Â all end here."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory import backend, memory
from attnfield.theory.attention_scatter import add_tile
from attnfield.theory.model import Attention
from attnfield.theory.products import mix
from attnfield.theory.tiles import Tile, group_size
from attnfield.theory.type_table import Labels


class AttentionSums(NamedTuple):
    """Attention mass in float64, 8·H·(C² + 3·rows + 3·T) bytes whatever the corpus.

    A weight A_ij is mass on itself (j = i), on the start (j = 0), or else on an ordinary key.
    """

    pair: Tensor
    """On ordinary keys, by the classes of query and key. Read it with `pair_by_head`.

    Its H·C² numbers are a table [C, C, heads] for each group of heads in turn, so that a pair of
    positions touches one short run of memory.
    """
    offset: Tensor
    """[H, 2T - 1], on ordinary keys, at index j - i + T - 1."""
    received: Tensor
    """[H, rows], on ordinary keys, by the key's type."""
    own: Tensor
    """[H, rows], on itself, by the query's type."""
    start: Tensor
    """[H, rows], on the start, by the query's type."""
    start_by_position: Tensor
    """[H, T]"""

    @classmethod
    def zeros(
        cls, heads: int, rows: int, classes: int, context: int, device: torch.device
    ) -> "AttentionSums":
        shapes = [(heads, size) for size in (2 * context - 1, rows, rows, rows, context)]
        zeros = partial(memory.zeros, dtype=torch.float64, device=device)
        return cls(zeros(heads * classes**2), *(zeros(*shape) for shape in shapes))

    @property
    def heads(self) -> int:
        return len(self.own)

    @property
    def classes(self) -> int:
        return math.isqrt(len(self.pair) // self.heads)

    def pair_by_head(self, dtype: torch.dtype) -> Tensor:
        """`pair` as a new table, [H, C, C]."""
        classes, device = self.classes, self.pair.device
        table = memory.zeros(self.heads, classes, classes, dtype=dtype, device=device)
        for source, target in zip(self._groups(), table.split(group_size(self.heads)), strict=True):
            for rows in memory.cache_sized(classes, source[0].nbytes, device):
                target[:, rows] = source[rows].permute(2, 0, 1)
        return table

    def _groups(self) -> list[Tensor]:
        parts = self.pair.split(group_size(self.heads) * self.classes**2)
        return [part.view(self.classes, self.classes, -1) for part in parts]

    def of_head(self, head: int) -> "AttentionSums":
        group, member = divmod(head, group_size(self.heads))
        pair = self._groups()[group][..., member].flatten()
        return AttentionSums(pair, *(table[head, None] for table in self[1:]))

    def passing(self, tiles: Iterable[Tile], labels: Labels, by_key: bool = True) -> Iterator[Tile]:
        """Add each tile while it is in cache, and pass it on.

        Without `by_key`, `offset` and `received` may be left out.
        """
        if not backend.uses_numba(self.pair.device):
            for tile in tiles:
                _add_with_torch(self, tile, labels)
                yield tile
            return
        pair, *others = (table.numpy() for table in self)
        pair, size = pair.reshape(self.heads, self.classes, -1), group_size(self.heads)
        rows, classes = labels.rows.numpy(), labels.classes.long().contiguous().numpy()
        mask, threads = (labels.has_start, labels.causal), backend.threads()
        for tile in tiles:
            heads, windows, queries, _ = tile.span
            where = queries.start, rows[windows], classes[windows], *mask
            tables = (table[heads] for table in (pair, *others))
            add_tile(tile.weights.contiguous().numpy(), *where, by_key, size, threads, *tables)
            yield tile

    def record(self, labels: Labels, attention: Attention) -> Tensor:
        """An `Attend` that adds the layer's attention and leaves its output as it is."""
        return mix(self.passing(attention.tiles(), labels), attention.values, self.heads)

    def add(self, tiles: Iterable[Tile], labels: Labels, by_key: bool = True) -> None:
        for _ in self.passing(tiles, labels, by_key):
            pass


def _add_with_torch(sums: AttentionSums, tile: Tile, labels: Labels) -> None:
    """Off the CPU a tile holds every head."""
    span, weights = tile.span, tile.weights.to(torch.float64, copy=True)
    rows, classes = labels.rows[span.windows], labels.classes[span.windows]
    query_rows = rows[:, span.queries].flatten()

    own = weights.diagonal(span.queries.start, 2, 3)
    sums.own.index_add_(1, query_rows, own.flatten(1))
    own.zero_()
    if labels.has_start:
        start = weights[..., 0]
        sums.start.index_add_(1, query_rows, start.flatten(1))
        sums.start_by_position[:, span.queries] += start.sum(1)
        start.zero_()

    pairs = classes[:, span.queries, None] * sums.classes + classes[:, None, : span.keys]
    offsets = sums.offset.shape[1] // 2 - span.lags(weights.device)
    for table, group in zip(sums._groups(), weights.split(group_size(sums.heads)), strict=True):
        table.flatten(0, 1).index_add_(0, pairs.flatten(), group.flatten(1).T)
    sums.offset.index_add_(1, offsets.flatten(), weights.sum(1).flatten(1))
    sums.received.index_add_(1, rows[:, : span.keys].flatten(), weights.sum(2).flatten(1))
