"""The continuous limit of n unit tokens that share one cosine ρ.

The equation is separable, so time is a quadrature and ρ(t) its inverse. In u = -ln(1 - ρ), and with
times in logarithms, that holds for any β, where an ODE solver would meet rates like e^±β.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import tanhsinh
from scipy.optimize.elementwise import find_root

from attnfield.theory.core.arguments import (
    Floats,
    common_cosine,
    finite_array,
    increasing_times,
    number_between,
)

# Beyond this u, ρ rounds to 1.
_MERGED = 40.0


def flow_cosine(
    tokens: int, cosine: float, beta: ArrayLike, times: ArrayLike, softmax: bool = True
) -> Floats:
    """The cosine ρ [*beta.shape, R] that unit tokens share, in the continuous limit.

    ρ' = 2e^(βρ)(1 - ρ)(1 + (n - 1)ρ) / Z, with Z = e^β + (n - 1)e^(βρ), or n without the softmax.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        times: [R], from 0 upwards.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
    """
    n, rho = common_cosine(tokens, cosine)
    betas = finite_array("beta", beta, low=0)[..., None]
    instants = increasing_times(times)
    start = -np.log1p(-rho)

    def lateness(u: Floats, b: Floats, log_time: Floats) -> Floats:
        return np.tanh(_log_travel_time(n, start, u, b, softmax) - log_time)

    log_times = np.log(np.maximum(instants, np.finfo(float).tiny))
    root = find_root(
        lateness, (start, _MERGED), args=(betas, log_times), tolerances={"xatol": 1e-14}
    )
    merged = lateness(np.array(_MERGED), betas, log_times) <= 0
    return np.where(instants == 0, rho, np.where(merged, 1.0, -np.expm1(-root.x)))


def clustering_time(
    tokens: int, cosine: float, beta: ArrayLike, threshold: float = 0.999, softmax: bool = True
) -> Floats:
    """The time [*beta.shape] at which `flow_cosine` reaches `threshold`; inf if that overflows.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        threshold: the cosine at which tokens count as clustered.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
    """
    n, rho = common_cosine(tokens, cosine)
    end = -np.log1p(-number_between("threshold", threshold, rho, 1))
    betas = finite_array("beta", beta, low=0)
    with np.errstate(over="ignore"):
        return np.exp(_log_travel_time(n, -np.log1p(-rho), end, betas, softmax))


def causal_pair_cosine(cosine: float, beta: ArrayLike, times: ArrayLike) -> Floats:
    """ρ [*beta.shape, R] for two tokens under the causal mask: ρ' = (1 - ρ²)/(1 + e^(β(1 - ρ))).

    The first token stays put, so this is the unmasked pair at half speed.

    Args:
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        times: [R], from 0 upwards.
    """
    return flow_cosine(2, cosine, beta, increasing_times(times) / 2)


def _log_travel_time(n: int, start: float, end: Floats, beta: Floats, softmax: bool) -> Floats:
    """ln ∫ du / u' from `start` to `end`."""

    def log_slowness(travelled: Floats, b: Floats) -> Floats:
        gap = np.exp(-start - travelled)
        inverse_weight = (
            np.logaddexp(b * gap, np.log(n - 1)) if softmax else np.log(n) - b * (1 - gap)
        )
        return inverse_weight - np.log(2 * (n - (n - 1) * gap))

    # The coarsest levels can agree by chance and stop the refinement early.
    return tanhsinh(log_slowness, 0, end - start, args=(beta,), log=True, minlevel=5).integral.real
