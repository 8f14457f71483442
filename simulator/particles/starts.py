"""Starting positions, each [S, n, d]."""

import numpy as np
from numpy.typing import ArrayLike

from attnfield.theory.core.arguments import (
    Floats,
    common_cosine,
    gaussian_moments,
    whole_number,
)


def uniform_starts(starts: int, tokens: int, dimension: int, seed: int = 0) -> Floats:
    """[S, n, d]: independent tokens, uniform on the unit sphere.

    Args:
        starts: the number of systems, S.
        tokens: in each, n.
        dimension: d.
        seed: draws them.
    """
    x = _standard_normal(starts, tokens, whole_number("dimension", dimension), seed)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def gaussian_starts(
    starts: int, tokens: int, mean: ArrayLike, covariance: ArrayLike, seed: int = 0
) -> Floats:
    """[S, n, d]: independent Gaussian tokens.

    Args:
        starts: the number of systems, S.
        tokens: in each, n.
        mean: [d].
        covariance: [d, d].
        seed: draws them.
    """
    centre, spread = gaussian_moments(mean, covariance)
    variances, axes = np.linalg.eigh(spread)
    root = axes * np.sqrt(variances.clip(0)) @ axes.T
    return centre + _standard_normal(starts, tokens, len(centre), seed) @ root


def equiangular_start(tokens: int, cosine: float) -> Floats:
    """[1, n, n]: unit tokens with the same cosine between every pair.

    Args:
        tokens: their number n.
        cosine: between each pair.
    """
    n, rho = common_cosine(tokens, cosine)
    across, along = np.sqrt(1 - rho), np.sqrt(1 + (n - 1) * rho)
    return (across * np.eye(n) + (along - across) / n)[None]


def _standard_normal(starts: int, tokens: int, dimension: int, seed: int) -> Floats:
    shape = (whole_number("starts", starts), whole_number("tokens", tokens), dimension)
    return np.random.default_rng(whole_number("seed", seed, low=0)).standard_normal(shape)
