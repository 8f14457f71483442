"""A planted head with a flat lag profile over many independent tokens."""

import numpy as np
from numpy.typing import ArrayLike

from attnfield.theory.core.arguments import Floats, finite_array, probabilities
from attnfield.theory.core.errors import AttnfieldError


def long_context_kernel(frequencies: ArrayLike, pair_weights: ArrayLike) -> Floats:
    """K[s, t] = p[t]·w[s, t] / (p·w[s]), [V, V].

    A query with m keys is within O(1/m) of it, so a window's average is within O(ln T / T).

    Args:
        frequencies: p, [V].
        pair_weights: w, [V, V], query type by key type.
    """
    p, relative = _relative_weights(frequencies, pair_weights)
    return p * relative


def fluctuation_variance(
    frequencies: ArrayLike, pair_weights: ArrayLike, values: ArrayLike, keys: ArrayLike
) -> Floats:
    """The variance of the output about its mean o, [*keys.shape, V], by query type.

    E‖output - o‖² = (1/m)·Σₜ p[t]·(w[s, t] / (p·w[s]))²·‖v[t] - o‖², to first order in 1/m.

    Args:
        frequencies: p, [V].
        pair_weights: w, [V, V], query type by key type.
        values: v, [V, d], by type.
        keys: their number m, or an array of numbers.
    """
    p, relative = _relative_weights(frequencies, pair_weights)
    v = finite_array("values", values, (len(p), "d"))
    m = finite_array("keys", keys, low=1)
    spread = np.array([((v - output) ** 2).sum(axis=1) for output in (p * relative) @ v])
    return (p * relative**2 * spread).sum(axis=1) / m[..., None]


def _relative_weights(frequencies: ArrayLike, pair_weights: ArrayLike) -> tuple[Floats, Floats]:
    p = probabilities("frequencies", frequencies, ("V",))
    w = finite_array("pair_weights", pair_weights, (len(p), len(p)), low=0)
    mean_weight = w @ p
    if not mean_weight.all():
        raise AttnfieldError("pair_weights has a row with no weight on any type that occurs")
    return p, w / mean_weight[:, None]
