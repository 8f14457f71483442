"""The exact effect of finite layers on n unit tokens that share one cosine ρ."""

import numpy as np
from numpy.typing import ArrayLike

from attnfield.theory.core.arguments import (
    Floats,
    common_cosine,
    finite_array,
    number_between,
    positive_number,
    whole_number,
)


def layer_cosine(
    tokens: int,
    cosine: float,
    beta: ArrayLike,
    layers: int,
    step: float = 0.1,
    softmax: bool = True,
) -> Floats:
    """ρ [*beta.shape, layers + 1] under x ← normalise(x + h·attention), from ρ = `cosine`.

    With a = e^(βρ)/(e^β + (n - 1)e^(βρ)), c = 1 + h(1 - na), u = ha and
    k = (2cu + nu²)(1 + (n - 1)ρ), the next cosine is (c²ρ + k)/(c² + k).

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        layers: how many to apply.
        step: h. Layer l is at time l·h.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
    """
    n, rho = common_cosine(tokens, cosine)
    betas, h = finite_array("beta", beta, low=0), positive_number("step", step)
    path = [np.full(betas.shape, rho)]
    for _ in range(whole_number("layers", layers, low=0)):
        path.append(_next_cosine(n, path[-1], betas, 1 / h, softmax))
    return np.stack(path, axis=-1)


def clustering_layer(
    tokens: int,
    cosine: float,
    beta: ArrayLike,
    layers: int,
    step: float = 0.1,
    threshold: float = 0.999,
    softmax: bool = True,
) -> Floats:
    """The first layer [*beta.shape] at which `layer_cosine` reaches `threshold`, or else inf.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        layers: the most to try.
        step: h. Layer l is at time l·h.
        threshold: the cosine at which tokens count as clustered.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
    """
    path = layer_cosine(tokens, cosine, beta, layers, step, softmax)
    reached = path >= number_between("threshold", threshold, cosine, 1)
    return np.where(reached.any(axis=-1), reached.argmax(axis=-1), np.inf)


def scaled_cosine(tokens: int, cosine: float, gamma: ArrayLike) -> Floats:
    """ρ [*gamma.shape] after one layer with β = γ·ln n and no residual, exactly.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        gamma: γ ≥ 0, a number or an array.
    """
    n, rho = common_cosine(tokens, cosine)
    beta = finite_array("gamma", gamma, low=0) * np.log(float(n))
    return _next_cosine(n, np.array(rho), beta, residual=0, softmax=True)


def scaled_cosine_limit(cosine: float, gamma: ArrayLike) -> Floats:
    """`scaled_cosine` as n → ∞: 1, 4ρ/(1 + 3ρ) or ρ as γ is below, at or above 1/(1 - ρ).

    Args:
        cosine: ρ > 0 at the start.
        gamma: γ ≥ 0, a number or an array.
    """
    rho = number_between("cosine", cosine, 0, 1)
    ratio = finite_array("gamma", gamma, low=0) * (1 - rho)
    critical = np.abs(ratio - 1) < 1e-12
    return np.select([critical, ratio < 1], [4 * rho / (1 + 3 * rho), 1.0], rho)


def _next_cosine(n: int, rho: Floats, beta: Floats, residual: float, softmax: bool) -> Floats:
    """The cosine between the vectors residual·xᵢ + attentionᵢ ∝ c·xᵢ + u·Σⱼxⱼ.

    Both coefficients are in units of a token's weight on itself, so that neither overflows.
    """
    u = np.exp(-beta * (1 - rho))
    inverse_self_weight = 1 + (n - 1) * u if softmax else n * np.exp(-beta)
    c = residual * inverse_self_weight + 1 - u
    k = (2 * c * u + n * u**2) * (1 + (n - 1) * rho)
    return (c**2 * rho + k) / (c**2 + k)
