"""The accumulator's inner loop on the CPU. `AttentionSums` says what the tables hold.

Each number in a table has one owner among the threads, so nothing races, and it gets its terms in
the same order whatever their count.
"""

import numba
import numpy as np

from attnfield.theory.simd.addresses import address
from attnfield.theory.simd.transpose import COLUMNS, ROWS, add_columns


@numba.njit(parallel=True, cache=True)
def add_tile(
    weights: np.ndarray,
    first_head: int,
    first_query: int,
    rows: np.ndarray,
    classes: np.ndarray,
    has_start: bool,
    causal: bool,
    by_key: bool,
    threads: int,
    pair: np.ndarray,
    offset: np.ndarray,
    received: np.ndarray,
    own: np.ndarray,
    start: np.ndarray,
    start_by_position: np.ndarray,
) -> None:
    """Add `weights` [H, B, Q, K], whose positions have the `rows` and `classes` [B, T]."""
    heads, windows, queries, keys = weights.shape
    first_key, last_key = (1 if has_start else 0), (0 if causal else keys)
    owners = _owners(classes[:, first_query : first_query + queries], len(pair), threads)
    for thread in numba.prange(threads):
        for n in range(thread * heads // threads, (thread + 1) * heads // threads):
            h = first_head + n
            for b in range(windows):
                for q in range(queries):
                    i = first_query + q
                    own[h, rows[b, i]] += weights[n, b, q, i]
                    if has_start and i > 0:
                        start[h, rows[b, i]] += weights[n, b, q, 0]
                        start_by_position[h, i] += weights[n, b, q, 0]
                if by_key:
                    where = first_query, first_key, last_key, rows[b]
                    _add_by_key(weights[n, b], where, offset[h], received[h])
        for b in range(windows):
            for q in range(queries):
                i = first_query + q
                if owners[classes[b, i]] == thread:
                    for low, high in ((first_key, i), (i + 1, last_key)):
                        _add_by_pair(weights, b, q, low, high, classes, pair, i, first_head)


@numba.njit(cache=True)
def _owners(classes: np.ndarray, count: int, threads: int) -> np.ndarray:
    """A thread for each class among some queries: the least busy when the class first occurs."""
    owners, loads, sizes = np.full(count, -1), np.zeros(threads), np.zeros(count)
    for c in classes.flat:
        sizes[c] += 1
    for c in classes.flat:
        if owners[c] < 0:
            owners[c] = loads.argmin()
            loads[owners[c]] += sizes[c]
    return owners


@numba.njit(inline="always")
def _add_by_pair(
    weights: np.ndarray,
    b: int,
    q: int,
    low: int,
    high: int,
    classes: np.ndarray,
    pair: np.ndarray,
    i: int,
    first_head: int,
) -> None:
    """pair[c_i, c_j, first_head + h] += weights[h, b, q, j], for j from `low` up to `high`."""
    heads, size, a = len(weights), weights.itemsize, classes[b, i]
    head_stride, cell_stride = weights.strides[0], pair.strides[1]
    row = address(weights) + b * weights.strides[1] + q * weights.strides[2]
    cells = address(pair) + a * pair.strides[0] + 8 * first_head
    indices = address(classes) + b * classes.strides[0]
    whole_heads, whole_keys = heads - heads % ROWS, high - max(0, high - low) % COLUMNS
    for j in range(low, whole_keys if whole_heads else low, COLUMNS):
        for h in range(0, whole_heads, ROWS):
            source = row + h * head_stride + j * size, head_stride
            add_columns(weights, source, (cells + 8 * h, cell_stride), indices + 8 * j)
    # Unsigned indices spare the checks for negative ones.
    by_class, key_classes = pair[a], classes[b]
    for h in range(heads):
        column, by_key = np.uint64(first_head + h), weights[h, b, q]
        for j in range(np.uint64(whole_keys if h < whole_heads else low), np.uint64(high)):
            by_class[np.uint64(key_classes[j]), column] += by_key[j]


@numba.njit(cache=True)
def _add_by_key(
    weights: np.ndarray,
    where: tuple[int, int, int, np.ndarray],
    offset: np.ndarray,
    received: np.ndarray,
) -> None:
    """One head's weights in one window, [Q, K], by the offset and the type of ordinary keys."""
    (queries, keys), (first_query, first_key, last_key, rows) = weights.shape, where
    # Sums of no more terms than a tile has rows, so the tile's own precision will do.
    by_key, by_offset = np.zeros(keys, weights.dtype), np.zeros(keys + queries, weights.dtype)
    for q in range(queries):
        i, row, shifted = first_query + q, weights[q], by_offset[queries - 1 - q :]
        for low, high in ((first_key, i), (i + 1, last_key)):
            for j in range(np.uint64(low), np.uint64(high)):
                by_key[j] += row[j]
                shifted[j] += row[j]
    for j in range(keys):
        received[rows[j]] += by_key[j]
    farthest = offset[len(offset) // 2 - (first_query + queries - 1) :]
    for j in range(keys + queries - 1):
        farthest[j] += by_offset[j]
