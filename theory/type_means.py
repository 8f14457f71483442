"""Streaming means of vectors by token type."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from attnfield.theory import memory

WIDE_ROWS = 1024


class Groups:
    """A batch's positions, grouped by type once for every table that the batch updates."""

    def __init__(self, rows: Tensor, counts: Tensor, device: torch.device):
        """`rows` [B, T] and the running `counts`, which this advances, are on the CPU."""
        ordered, order = rows.flatten().sort(stable=True)
        self.cpu_rows, sizes = ordered.unique_consecutive(return_counts=True)
        counts[self.cpu_rows] += sizes
        self.cpu_offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        self.order, self.offsets = order.to(device), self.cpu_offsets.to(device)
        self.rows = self.cpu_rows.to(device)
        self.sizes = sizes[:, None].to(device)
        self.totals = counts[self.cpu_rows, None].to(device)

    def below(self, row: int) -> int:
        """How many groups have a row less than `row`."""
        return int(torch.searchsorted(self.cpu_rows, row))

    def sums(self, vectors: Tensor, groups: int) -> Tensor:
        """[B·T, n] -> the sum over each of the first `groups` groups."""
        members = self.order[: int(self.cpu_offsets[groups])]
        return embedding_bag(members, vectors, self.offsets[:groups], mode="sum")


class TypeMeans:
    """mean[row] ← mean + (Σ batch - n·mean) / count. Holds rows × size numbers.

    A running mean keeps its magnitude, so rare types are safe in float32 however long the
    corpus. The leading rows are updated by nearly every batch and are kept in float64.
    """

    def __init__(self, rows: int, size: int, precision: torch.dtype, device: torch.device):
        self.table = memory.zeros(rows, size, dtype=precision, device=device)
        self.wide = memory.zeros(min(rows, WIDE_ROWS), size, dtype=torch.float64, device=device)

    def add(self, vectors: Tensor, groups: Groups) -> None:
        """Add a batch, [B, T, ...]. Rows past the end of the table are left out."""
        wide, kept = groups.below(len(self.wide)), groups.below(len(self.table))
        if kept == 0:
            return
        sums = groups.sums(vectors.to(self.table.dtype).reshape(-1, self.table.shape[1]), kept)
        for table, part in ((self.wide, slice(0, wide)), (self.table, slice(wide, kept))):
            rows = groups.rows[part]
            means = table.index_select(0, rows)
            sizes = groups.sizes[part].to(table.dtype)
            means.lerp_(sums[part].to(table.dtype).div_(sizes), sizes / groups.totals[part])
            table.index_copy_(0, rows, means)

    def result(self) -> Tensor:
        """[rows, size]"""
        self.table[: len(self.wide)] = self.wide
        return self.table
