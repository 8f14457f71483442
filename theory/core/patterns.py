"""Attention weights as a recipe. A backend may apply one without ever writing the weights out."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_PIECE_ROWS, _PIECE_WEIGHTS = 128, 1 << 24


class Span(NamedTuple):
    """A rectangular piece of a pattern. Its keys are the first `keys` positions."""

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


class Extent(NamedTuple):
    """The size of a pattern, whose weights would be [heads, windows, length, length]."""

    heads: int
    windows: int
    length: int
    causal: bool

    def spans(self, heads: int, rows: int, weights: int) -> Iterator[Span]:
        """Cover the mask by pieces of so many `heads`, `rows` and, roughly, `weights`."""
        per_window = min(heads, self.heads) * min(rows, self.length) * self.length
        for head_range in _cut(self.heads, heads):
            for window_range in _cut(self.windows, max(1, weights // per_window)):
                for queries in _cut(self.length, rows):
                    keys = queries.stop if self.causal else self.length
                    yield Span(head_range, window_range, queries, keys)


def _cut(size: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, size)) for first in range(0, size, step))


class Pattern(Protocol):
    """One layer's weights on one batch: a model's A, or the field's Â."""

    @property
    def extent(self) -> Extent: ...

    def weights(self, span: Span) -> Tensor:
        """The definition of the weights: a new tensor of `span.shape`, zero outside the mask."""


def pieces(pattern: Pattern) -> Iterator[tuple[Span, Tensor]]:
    """All of a pattern's weights, in bounded memory. Each piece has every head."""
    extent = pattern.extent
    for span in extent.spans(extent.heads, _PIECE_ROWS, _PIECE_WEIGHTS):
        yield span, pattern.weights(span)


def chosen_rows(pattern: Pattern, heads: list[int], windows: Tensor, queries: Tensor) -> Tensor:
    """The rows at `windows` [N] and `queries` [N], as [heads, N, T], on the CPU in float64."""
    extent, wanted = pattern.extent, torch.tensor(heads)
    rows = torch.zeros(len(heads), len(windows), extent.length, dtype=torch.float64)
    for piece in extent.spans(extent.heads, _PIECE_ROWS, _PIECE_WEIGHTS):
        inside = _within(windows, piece.windows) & _within(queries, piece.queries)
        if inside.any():
            window, query = windows[inside], queries[inside]
            span = Span(_range_of(wanted), _range_of(window), _range_of(query), piece.keys)
            head, window, query = (index - index.min() for index in (wanted, window, query))
            weights = pattern.weights(span)[head[:, None], window, query]
            rows[:, inside, : span.keys] = weights.to(rows)
    return rows


def _within(indices: Tensor, part: slice) -> Tensor:
    return (indices >= part.start) & (indices < part.stop)


def _range_of(indices: Tensor) -> slice:
    return slice(int(indices.min()), int(indices.max()) + 1)


def head_matrix(pattern: Pattern, head: int) -> Tensor:
    """One head's whole attention, [B, T, T], on the CPU in float64."""
    _, windows, length, _ = pattern.extent
    whole = Span(slice(head, head + 1), slice(0, windows), slice(0, length), length)
    return pattern.weights(whole)[0].to("cpu", torch.float64)


def visible(lags: Tensor, causal: bool, sliding_window: int | None) -> Tensor:
    """The mask: whether a query may attend to the key `lags` positions before it."""
    allowed = lags >= 0 if causal else torch.ones_like(lags, dtype=torch.bool)
    return allowed if sliding_window is None else allowed & (lags.abs() < sliding_window)


def for_heads(vectors: Tensor, heads: int) -> Tensor:
    """Keys or values as each query head reads them, [Hv, ...] -> [H, ...]."""
    return vectors if len(vectors) == heads else vectors.repeat_interleave(heads // len(vectors), 0)


def widened(vectors: Tensor) -> Tensor:
    """In float32, or in float64 if it is."""
    return vectors.to(torch.promote_types(vectors.dtype, torch.float32))
