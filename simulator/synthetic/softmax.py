"""The inner loop: a tile's tabulated logits and their softmax, in one pass through the cache."""

import numba
import numpy as np

from attnfield.simulator.fast_exp import exp
from attnfield.theory.backend import FASTMATH


@numba.njit(parallel=True, cache=True, fastmath=FASTMATH, error_model="numpy")
def fill_tile(
    weights: np.ndarray,
    holds_logits: bool,
    first_query: int,
    tokens: np.ndarray,
    has_start: bool,
    causal: bool,
    offset: np.ndarray,
    pair: np.ndarray,
    sink: np.ndarray,
    match: np.ndarray,
) -> int:
    """Turn `weights` [H, B, Q, K] into attention, and count the rows that are not finite.

    With `holds_logits`, what it holds is added to the logits. `tokens` is [B, T], unsigned.
    `offset` is [H, 2T - 1], at index j - i + T - 1. `pair` is [H, V, V], or [H, 1, 1] for none.
    `sink` and `match` are [H, V].
    """
    heads, windows, queries, keys = weights.shape
    zero, one = weights.dtype.type(0), weights.dtype.type(1)
    hidden = weights.dtype.type(-np.inf)
    broken = 0
    for job in numba.prange(heads * windows):
        h, b = np.int64(job) // windows, np.int64(job) % windows
        for q in range(queries):
            i = first_query + q
            s, shift = tokens[b, i], np.uint64(offset.shape[1] // 2 - i)
            seen = np.uint64(i + 1 if causal else keys)
            on_start = sink[h, s] + (weights[h, b, q, 0] if holds_logits else zero)
            # Whole rows make long vector loops, which beat stopping at the mask.
            for j in range(np.uint64(keys)):
                held = weights[h, b, q, j] if holds_logits else zero
                weights[h, b, q, j] = held + offset[h, j + shift] if j < seen else hidden
            if pair.shape[1] > 1:
                for j in range(seen):
                    weights[h, b, q, j] += pair[h, s, tokens[b, j]]
            if match[h, s] != 0:
                gain, itself = match[h, s], np.uint64(i)
                for j in range(np.uint64(keys - 1)):
                    follows = (tokens[b, j] == s) & (j != itself)
                    weights[h, b, q, j + np.uint64(1)] += gain if follows else zero
            if has_start:
                weights[h, b, q, 0] = on_start
            top = hidden
            for j in range(seen):
                top = max(top, weights[h, b, q, j])
            total = zero
            for j in range(np.uint64(keys)):
                weights[h, b, q, j] = exp(weights[h, b, q, j] - top)
                total += weights[h, b, q, j]
            broken += 0 if total > 0 else 1
            scale = one / total
            for j in range(np.uint64(keys)):
                weights[h, b, q, j] *= scale
    return broken
