"""The one accumulator. Tiles from a transformer, the simulator or Â all end here."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from attnfield.theory import backend
from attnfield.theory.model import Attention
from attnfield.theory.simd import prefetch
from attnfield.theory.tiles import Tile, mix


class Labels(NamedTuple):
    """What a batch's positions are filed under."""

    rows: Tensor
    """[B, T]"""
    classes: Tensor
    """[B, T]"""
    has_start: bool
    causal: bool


class AttentionSums(NamedTuple):
    """Attention mass in float64, 8·H·(C² + 3·rows + 3·T) bytes whatever the corpus.

    A weight A_ij is mass on itself (j = i), on the start (j = 0), or else on an ordinary key.
    """

    pair: Tensor
    """[H, C, C], on ordinary keys, by the classes of query and key."""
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
        shapes = [(classes, classes), (2 * context - 1,), (rows,), (rows,), (rows,), (context,)]
        return cls(*(backend.zeros(heads, *s, dtype=torch.float64, device=device) for s in shapes))

    def of_heads(self, heads: slice) -> "AttentionSums":
        return AttentionSums(*(table[heads] for table in self))

    def passing(self, tiles: Iterable[Tile], labels: Labels, by_key: bool = True) -> Iterator[Tile]:
        """Add each tile while it is in cache, and pass it on.

        Without `by_key`, `offset` and `received` may be left out.
        """
        if not backend.uses_numba(self.pair.device):
            for tile in tiles:
                _add_with_torch(self.of_heads(tile.span.heads), tile, labels)
                yield tile
            return
        tables = [table.numpy() for table in self]
        rows, classes = labels.rows.numpy(), labels.classes.numpy().astype(np.uint32)
        for tile in tiles:
            heads, windows, queries, _ = tile.span
            where = queries.start, rows[windows], classes[windows], labels.has_start, labels.causal
            _add_with_numba(
                tile.weights.numpy(), *where, by_key, *(table[heads] for table in tables)
            )
            yield tile

    def record(self, labels: Labels, attention: Attention) -> Tensor:
        """An `Attend` that adds the layer's attention and leaves its output as it is."""
        return mix(self.passing(attention.tiles(), labels), attention.values, len(self.pair))

    def add(self, tiles: Iterable[Tile], labels: Labels, by_key: bool = True) -> None:
        for _ in self.passing(tiles, labels, by_key):
            pass


def _add_with_torch(sums: AttentionSums, tile: Tile, labels: Labels) -> None:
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

    pairs = classes[:, span.queries, None] * sums.pair.shape[-1] + classes[:, None, : span.keys]
    offsets = sums.offset.shape[1] // 2 - span.lags(weights.device)
    sums.pair.flatten(1).index_add_(1, pairs.flatten(), weights.flatten(1))
    sums.offset.index_add_(1, offsets.flatten(), weights.sum(1).flatten(1))
    sums.received.index_add_(1, rows[:, : span.keys].flatten(), weights.sum(2).flatten(1))


@numba.njit(parallel=True, cache=True)
def _add_with_numba(
    weights: np.ndarray,
    first_query: int,
    rows: np.ndarray,
    classes: np.ndarray,
    has_start: bool,
    causal: bool,
    by_key_too: bool,
    pair: np.ndarray,
    offset: np.ndarray,
    received: np.ndarray,
    own: np.ndarray,
    start: np.ndarray,
    start_by_position: np.ndarray,
) -> None:
    heads, windows, queries, keys = weights.shape
    zero_offset = offset.shape[1] // 2
    first_key = 1 if has_start else 0
    for h in numba.prange(heads):  # A head's tables belong to one thread, so nothing races.
        # Sums of no more terms than a tile has rows, so the tile's own precision will do.
        by_key, by_offset = np.empty(keys, weights.dtype), np.empty(keys + queries, weights.dtype)
        for b in range(windows):
            key_classes = classes[b]
            by_key[:], by_offset[:] = 0, 0
            for q in range(queries):
                i, row = first_query + q, weights[h, b, q]
                own[h, rows[b, i]] += row[i]
                if has_start and i > 0:
                    start[h, rows[b, i]] += row[0]
                    start_by_position[h, i] += row[0]
                prefetch(pair[h, key_classes[min(i + 1, keys - 1)]])
                by_class, shifted = pair[h, key_classes[i]], by_offset[queries - 1 - q :]
                for low, high in ((first_key, i), (i + 1, 0 if causal else keys)):
                    # Unsigned indices spare the checks for negative ones.
                    for j in range(np.uint64(low), np.uint64(high)):
                        by_class[key_classes[j]] += row[j]
                    for j in range(np.uint64(low), np.uint64(high if by_key_too else low)):
                        by_key[j] += row[j]
                        shifted[j] += row[j]
            for j in range(keys):
                received[h, rows[b, j]] += by_key[j]
            farthest = offset[h, zero_offset - (first_query + queries - 1) :]
            for j in range(keys + queries - 1):
                farthest[j] += by_offset[j]
