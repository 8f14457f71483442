"""Streaming means of vectors by token type."""

import torch
from torch import Tensor

from attnfield.theory.core import memory

WIDE_ROWS = 1024


class TypeGroups:
    """A batch's positions, grouped by type once for every table that the batch updates."""

    def __init__(self, rows: Tensor, counts: Tensor, real: Tensor | None = None):
        """`rows` [B, T] index the running `counts` [R], which this advances where `real` holds."""
        rows = rows if real is None else rows.where(real, len(counts))
        ordered, self.order = rows.flatten().sort(stable=True)
        bounds = torch.arange(len(counts) + 1, device=rows.device)
        self.offsets = torch.searchsorted(ordered, bounds)
        """[R + 1], where each row's positions begin in `order`."""
        self.sizes = self.offsets.diff()
        self.totals = counts.add_(self.sizes)


class TypeMeans:
    """mean[row] ← mean + (Σ batch - n·mean) / count. Holds rows × size numbers.

    A running mean keeps its magnitude, so rare types are safe in float32 however long the
    corpus. The leading rows are updated by nearly every batch and are kept in float64.
    """

    def __init__(self, rows: int, size: int, precision: torch.dtype, device: torch.device):
        self.table = memory.zeros(rows, size, dtype=precision, device=device)
        self.wide = memory.zeros(min(rows, WIDE_ROWS), size, dtype=torch.float64, device=device)

    def result(self) -> Tensor:
        """[rows, size]"""
        self.table[: len(self.wide)] = self.wide
        return self.table
