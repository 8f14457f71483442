"""A batch's update of the means by type, in one pass over its vectors."""

import numba
import numpy as np
import torch
from torch import Tensor

from attnfield.theory.backends.cpu.threads import FASTMATH
from attnfield.theory.core.type_means import TypeGroups, TypeMeans


def add_means(means: TypeMeans, vectors: Tensor, groups: TypeGroups) -> None:
    size = means.table.shape[1]
    vectors = vectors.detach().to(means.table.dtype).reshape(-1, size)
    vectors = vectors if vectors.stride(1) == 1 else vectors.contiguous()
    # Values are a part of a wider projection. Numba vectorises only what it knows to be contiguous.
    stride = vectors.stride(0)
    numbers = vectors.as_strided([(len(vectors) - 1) * stride + size], [1])
    tables = groups.order, groups.offsets, groups.totals, means.table, means.wide
    _add(numbers.numpy(), stride, torch.get_num_threads(), *(table.numpy() for table in tables))


@numba.njit(parallel=True, cache=True, fastmath=FASTMATH)
def _add(
    numbers: np.ndarray,
    stride: int,
    threads: int,
    order: np.ndarray,
    offsets: np.ndarray,
    totals: np.ndarray,
    table: np.ndarray,
    wide: np.ndarray,
) -> None:
    """The first rows are the commonest, so the threads take the rows in turn."""
    size = np.uint64(table.shape[1])
    for thread in numba.prange(threads):
        sums = np.empty(size, table.dtype)
        for row in range(thread, min(len(table), len(totals)), threads):
            count = offsets[row + 1] - offsets[row]
            if count == 0:
                continue
            for n in range(size):
                sums[n] = 0
            for member in range(offsets[row], offsets[row + 1]):
                vector = numbers[order[member] * stride :]
                for n in range(size):
                    sums[n] += vector[n]
            if row < len(wide):
                _update(wide[row], sums, count, totals[row])
            else:
                _update(table[row], sums, count, totals[row])


@numba.njit(inline="always")
def _update(mean: np.ndarray, sums: np.ndarray, count: int, total: int) -> None:
    number, share = mean.dtype.type(count), mean.dtype.type(1 / total)
    for n in range(np.uint64(len(mean))):
        mean[n] += (sums[n] - number * mean[n]) * share
