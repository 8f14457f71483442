"""Attention in tiles: no T x T matrix is held whole, and the masked half is never computed."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory import backend

CPU_ROWS, CPU_WEIGHTS_PER_THREAD = 64, 1 << 18
GPU_ROWS, GPU_WEIGHTS = 256, 1 << 26


class Span(NamedTuple):
    """Where a tile lies. Its keys are the first `keys` positions."""

    heads: slice
    windows: slice
    queries: slice
    keys: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        heads, windows, queries = (part.stop - part.start for part in self[:3])
        return heads, windows, queries, self.keys

    def lags(self, device: torch.device) -> Tensor:
        """i - j, [queries, keys]."""
        queries = torch.arange(self.queries.start, self.queries.stop, device=device)
        return queries[:, None] - torch.arange(self.keys, device=device)


class Tile(NamedTuple):
    span: Span
    weights: Tensor
    """[heads, windows, queries, keys], contiguous, and zero outside the mask."""


def group_size(heads: int) -> int:
    """How many heads the accumulator adds as one vector: at most 8, and half of up to 16.

    Two threads then each add the half of a tile that they made, which is still in their cache.
    """
    return math.ceil(heads / (2 * math.ceil(heads / 16)))


def spans(
    heads: int, windows: int, length: int, causal: bool, device: torch.device
) -> Iterator[Span]:
    """Cover a layer's attention. A tile holds whole groups of heads."""
    if backend.uses_numba(device):
        threads = backend.threads()
        head_step, rows = group_size(heads) * max(2, threads // 2), CPU_ROWS
        budget = threads * CPU_WEIGHTS_PER_THREAD
    else:
        head_step, rows, budget = heads, GPU_ROWS, GPU_WEIGHTS
    window_step = max(1, budget // (min(head_step, heads) * min(rows, length) * length))
    for head_range in _cut(heads, head_step):
        for window_range in _cut(windows, window_step):
            for queries in _cut(length, rows):
                yield Span(head_range, window_range, queries, queries.stop if causal else length)


def _cut(size: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, size)) for first in range(0, size, step))


def visible(lags: Tensor, causal: bool, sliding_window: int | None) -> Tensor:
    """The mask: whether a query may attend to the key `lags` positions before it."""
    allowed = lags >= 0 if causal else torch.ones_like(lags, dtype=torch.bool)
    return allowed if sliding_window is None else allowed & (lags.abs() < sliding_window)


def head_matrix(tiles: Iterable[Tile], head: int, windows: int, length: int) -> Tensor:
    """One head's whole attention, [B, T, T], on the CPU in float64."""
    matrix = torch.zeros(windows, length, length, dtype=torch.float64)
    for span, weights in tiles:
        if span.heads.start <= head < span.heads.stop:
            matrix[span.windows, span.queries, : span.keys] = weights[head - span.heads.start]
    return matrix
