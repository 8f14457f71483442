"""Noise as a hash of the tokens, so that batch size, window order and threads cannot change it."""

import numba
import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(cache=True, inline="always")
def _scramble(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@numba.njit(cache=True, parallel=True)
def hashed_noise(seed: int, tokens: np.ndarray, first: int, last: int, keys: int) -> np.ndarray:
    """[B, last - first, keys], of mean 0 and variance 1: each is a sum of four uniform draws.

    Entry (i, j) depends on the seed, j and the tokens up to i, so it is causal.
    """
    noise = np.empty((len(tokens), last - first, keys))
    quarter = np.uint64(0xFFFF)
    for b in numba.prange(len(tokens)):
        prefix = _scramble(np.uint64(seed) + _GOLDEN)
        for i in range(last):
            prefix = _scramble(prefix + _GOLDEN * np.uint64(tokens[b, i] + 1))
            for j in range(keys if i >= first else 0):
                bits = _scramble(~prefix + _GOLDEN * np.uint64(j))
                total = (bits & quarter) + (bits >> np.uint64(16) & quarter)
                total += (bits >> np.uint64(32) & quarter) + (bits >> np.uint64(48))
                noise[b, i - first, j] = (np.int64(total) - 2 * 0xFFFF) * (3**0.5 / 0x10000)
    return noise
