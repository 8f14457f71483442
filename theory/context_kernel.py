"""The context kernel Â: the attention expected from a window's token types alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from attnfield.theory import backend
from attnfield.theory.tiles import Span, Tile, spans
from attnfield.theory.type_table import Labels


@dataclass(frozen=True)
class ContextKernel:
    """Â_ij ∝ S[c_i]·P[i] if j is the start, D[c_i] if j = i, and W[c_i, c_j]·G[i - j] otherwise.

    G and P are zero wherever the model's mask hides a key.
    """

    pair: Tensor
    """W, [H, C, C]. The shape [H, 1, 1] means 1 everywhere."""
    offset: Tensor
    """G, [H, 2T - 1], at index j - i + T - 1."""
    own: Tensor
    """D, [H, C]"""
    start: Tensor
    """S, [H, C]"""
    start_by_position: Tensor
    """P, [H, T]"""

    def tiles(self, labels: Labels) -> Iterator[Tile]:
        """Â on a batch of windows no longer than the fitted ones."""
        classes, device = labels.classes, self.pair.device
        places = spans(len(self.pair), len(classes), classes.shape[1], labels.causal, device)
        if not backend.uses_numba(device):
            yield from (Tile(span, self._tile_with_torch(span, labels)) for span in places)
            return
        tables = [table.numpy() for table in vars(self).values()]
        indices = classes.numpy().astype(np.uint32)
        for span in places:
            weights = self.pair.new_empty(span.shape)
            where = span.queries.start, indices[span.windows], labels.has_start, labels.causal
            _fill_with_numba(weights.numpy(), *where, *(table[span.heads] for table in tables))
            yield Tile(span, weights)

    def _tile_with_torch(self, span: Span, labels: Labels) -> Tensor:
        heads, classes = span.heads, labels.classes[span.windows]
        queries = classes[:, span.queries]
        offsets = self.offset.shape[1] // 2 - span.lags(classes.device)
        weights = self.offset[heads][:, None, offsets].expand(span.shape).contiguous()
        if self.pair.shape[1] > 1:
            weights *= self.pair[heads][:, queries[:, :, None], classes[:, None, : span.keys]]
        if labels.has_start:
            by_position = self.start_by_position[heads, None, span.queries]
            weights[..., 0] = self.start[heads][:, queries] * by_position
        own = weights.diagonal(span.queries.start, 2, 3)
        own.copy_(self.own[heads][:, queries])
        own += weights.sum(-1) < torch.finfo(weights.dtype).tiny
        return weights.div_(weights.sum(-1, keepdim=True))


@numba.njit(parallel=True, cache=True, fastmath=backend.FASTMATH)
def _fill_with_numba(
    weights: np.ndarray,
    first_query: int,
    classes: np.ndarray,
    has_start: bool,
    causal: bool,
    pair: np.ndarray,
    offset: np.ndarray,
    own: np.ndarray,
    start: np.ndarray,
    start_by_position: np.ndarray,
) -> None:
    heads, windows, queries, keys = weights.shape
    zero_offset = offset.shape[1] // 2
    tiny = np.finfo(weights.dtype).tiny
    for job in numba.prange(heads * windows):
        h, b = np.int64(job) // windows, np.int64(job) % windows
        for q in range(queries):
            i = first_query + q
            a, row, by_offset = classes[b, i], weights[h, b, q], offset[h, zero_offset - i :]
            for j in range(np.uint64(keys)):
                row[j] = by_offset[j]
            if pair.shape[1] > 1:
                by_class, key_classes = pair[h, a], classes[b]
                for j in range(np.uint64(i if causal else keys)):
                    row[j] *= by_class[key_classes[j]]
            if has_start:
                row[0] = start[h, a] * start_by_position[h, i]
            row[i] = own[h, a]
            total = weights.dtype.type(0)
            for j in range(np.uint64(keys)):
                total += row[j]
            if total < tiny:  # No key is expected to get anything, and the mass must go somewhere.
                row[i] = total = weights.dtype.type(1)
            scale = weights.dtype.type(1) / total
            for j in range(np.uint64(keys)):
                row[j] *= scale
