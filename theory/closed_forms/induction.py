"""A planted induction match among keys that are otherwise equal."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from attnfield.theory.core.arguments import Floats, finite_array


def induction_attention(gain: ArrayLike, other_keys: ArrayLike) -> Floats:
    """a = e^κ / (e^κ + m), the attention on one key among others that are equal.

    Args:
        gain: κ, by which that key's logit lies above the others'.
        other_keys: their number m. It broadcasts with `gain`.
    """
    m = finite_array("other_keys", other_keys, low=1)
    return expit(finite_array("gain", gain) - np.log(m))


def induction_deviation(
    gain: ArrayLike, target_value: ArrayLike, other_values: ArrayLike
) -> Floats:
    """The routing deviation from uniform attention, [*gain.shape, d].

    It is (a - 1/(m + 1))·(target - mean of the others).

    Args:
        gain: κ, as in `induction_attention`.
        target_value: the value of the key that is matched, [d].
        other_values: those of the other keys, [m, d].
    """
    target = finite_array("target_value", target_value, ("d",))
    others = finite_array("other_values", other_values, ("m", len(target)))
    excess = induction_attention(gain, len(others)) - 1 / (len(others) + 1)
    return np.multiply.outer(excess, target - others.mean(axis=0))
