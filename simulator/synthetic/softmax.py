"""The inner loop: a tile's tabulated logits and their softmax, in one pass through the cache."""

from typing import NamedTuple

import numba
import numpy as np

from attnfield.theory.backends.cpu.softmax import JIT_OPTIONS, softmax_row


class Tables(NamedTuple):
    """A layer's tabulated logits, or their exponentials."""

    offset: np.ndarray
    """[H, 2T - 1], at index j - i + T - 1. It holds the mask."""
    pair: np.ndarray
    """[H, V, V], or [H, 1, 1] for a constant."""
    sink: np.ndarray
    """[H, V]"""
    match: np.ndarray
    """[H, V]"""

    def as_factors(self, causal: bool) -> Tables | None:
        """The exponentials, unless a product of them could leave the floating-point range."""
        visible = self.offset[:, : self.offset.shape[1] // 2 + 1] if causal else self.offset
        largest = sum(float(np.abs(table).max()) for table in (visible, *self[1:]))
        safe = largest < 0.75 * np.log(np.finfo(self.offset.dtype).max)
        return Tables(*map(np.exp, self)) if safe else None


@numba.njit(parallel=True, **JIT_OPTIONS)
def fill_tile(
    weights: np.ndarray,
    factored: bool,
    holds_logits: bool,
    first_query: int,
    order: np.ndarray,
    tokens: np.ndarray,
    has_start: bool,
    causal: bool,
    offset: np.ndarray,
    pair: np.ndarray,
    sink: np.ndarray,
    match: np.ndarray,
) -> int:
    """Turn `weights` [H, B, Q, K] into attention, and count the rows that are not finite.

    With `factored` the `Tables` are exponentials, which spares an exp for every weight. With
    `holds_logits`, what `weights` holds is added to the logits. `tokens` [B, T] are unsigned.
    `order` [B, Q] sorts the queries stably by type, so that those of one type share their
    look-ups, which are the one step that does not vectorise.
    """
    heads, windows, queries, keys = weights.shape
    zero, one = weights.dtype.type(0), weights.dtype.type(1)
    # Unsigned indices spare the checks for negative ones.
    width, step, middle = np.uint64(keys), np.uint64(1), offset.shape[1] // 2
    broken = 0
    for job in numba.prange(heads * windows):
        h, b = np.int64(job) // windows, np.int64(job) % windows
        by_key, ids, previous = np.empty(keys, weights.dtype), tokens[b], np.int64(-1)
        for n in range(queries):
            q = np.uint64(order[b, n])
            i = first_query + order[b, n]
            s, by_offset, row = ids[i], offset[h, middle - i :], weights[h, b, q]
            # Whole rows make long loops of one length, which beat stopping at the mask.
            if s != previous:
                previous, gain = np.int64(s), match[h, s]
                if pair.shape[1] > 1:
                    by_type = pair[h, s]
                    for j in range(width):
                        by_key[j] = by_type[ids[j]]
                else:
                    by_key[:] = pair[h, 0, 0]
                if gain != (one if factored else zero):
                    factor, term = (gain, zero) if factored else (one, gain)
                    after = by_key[1:]
                    for j in range(width - step):
                        hit = ids[j] == s
                        after[j] = after[j] * (factor if hit else one) + (term if hit else zero)
                if has_start and factored:
                    by_key[0] = zero
            # Following the query itself is no match.
            ahead, following = not causal and i + 1 < keys, zero
            if ahead:
                following = by_key[i + 1]
                by_key[i + 1] = pair[h, s, ids[i + 1]] if pair.shape[1] > 1 else pair[h, 0, 0]

            if factored:
                total = sink[h, s] if has_start else zero
                for j in range(width):
                    total += by_key[j] * by_offset[j]
                scale = one / total
                for j in range(width):
                    row[j] = by_key[j] * by_offset[j] * scale
                if has_start:
                    row[0] = sink[h, s] * scale
            else:
                seen = np.uint64(i + 1) if causal else width
                on_start = sink[h, s] + (row[0] if holds_logits else zero)
                for j in range(width):
                    logit = by_key[j] + by_offset[j] + (row[j] if holds_logits else zero)
                    row[j] = logit if j < seen else -np.inf
                if has_start:
                    row[0] = on_start
                broken += 0 if softmax_row(row) else 1
            if ahead:
                by_key[i + 1] = following
    return broken
