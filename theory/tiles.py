"""Attention in tiles: no T x T matrix is held whole, and the masked half is never computed."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory import backend
from attnfield.theory.simd import product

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
    """How many heads the accumulator adds as one vector: at most 8, in an even number of groups.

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


class RightFactor:
    """Matrices [Hv, B, K, N], laid out once to be multiplied by many tiles of H heads."""

    def __init__(self, matrices: Tensor, heads: int, scale: float = 1.0, *, traced: bool = False):
        """With `traced`, products go through torch, so that gradients do."""
        self.group = heads // len(matrices)
        self.packed = backend.uses_numba(matrices.device) and not traced
        if not self.packed:
            self.matrices = (matrices * scale).repeat_interleave(self.group, dim=0)
            return
        backend.threads()
        source = matrices.detach().numpy()
        pack, self.product = product.kernels(source.dtype)
        *batch, depth, columns = source.shape
        lanes = product.panel_lanes(columns, source.itemsize)
        self.panels = matrices.new_empty(*batch, -(-columns // lanes), depth, lanes).numpy()
        pack(source, source.dtype.type(scale), self.panels)

    def multiply(self, left: Tensor, span: Span, out: Tensor) -> None:
        """out[h, b, m, n] = Σ_k left[h, b, m, k] · matrix[k, n], over as many k and n as fit."""
        if self.packed:
            left = left if left.stride(-1) == 1 else left.contiguous()
            first = span.heads.start, span.windows.start
            self.product(left.detach().numpy(), self.panels, first, self.group, out.numpy())
        else:
            right = self.matrices[span.heads, span.windows, : left.shape[-1], : out.shape[-1]]
            out.copy_(left @ right)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def mix(tiles: Iterable[Tile], values: Tensor, heads: int, *, traced: bool = False) -> Tensor:
    """Σ_j A_ij · v_j: values [Hv, B, T, d] -> outputs [H, B, T, d]."""
    _, windows, length, size = values.shape
    factor = RightFactor(values, heads, traced=traced or needs_gradient(values))
    # Stored by position, as the output projection reads it.
    outputs = values.new_empty(windows, length, heads, size).permute(2, 0, 1, 3)
    for span, weights in tiles:
        factor.multiply(weights, span, outputs[span.heads, span.windows, span.queries])
    return outputs


def head_matrix(tiles: Iterable[Tile], head: int, windows: int, length: int) -> Tensor:
    """One head's whole attention, [B, T, T], on the CPU in float64."""
    matrix = torch.zeros(windows, length, length, dtype=torch.float64)
    for span, weights in tiles:
        if span.heads.start <= head < span.heads.stop:
            matrix[span.windows, span.queries, : span.keys] = weights[head - span.heads.start]
    return matrix


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[H or 1, M, K] @ [H, K, N], by the same route as the tiles."""
    (heads, depth, columns), rows = right.shape, left.shape[1]
    out = right.new_empty(rows, heads, columns).transpose(0, 1)
    span = Span(slice(0, heads), slice(0, 1), slice(0, rows), depth)
    left = left.expand(heads, -1, -1)
    RightFactor(right[:, None], heads).multiply(left[:, None], span, out[:, None])
    return out
