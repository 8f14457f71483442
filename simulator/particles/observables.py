"""What is measured on positions [..., n, d]."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from attnfield.theory.core.arguments import Floats, finite_array, finite_number
from attnfield.theory.core.errors import AttnfieldError


def pair_cosines(positions: ArrayLike) -> Floats:
    """⟨xᵢ, xⱼ⟩ for each pair i < j, [..., n(n - 1)/2]. On the sphere these are cosines.

    Args:
        positions: [..., n, d].
    """
    gram = _gram(positions)
    return gram[..., *np.triu_indices(gram.shape[-1], 1)]


def log_energy(positions: ArrayLike, beta: float) -> Floats:
    """ln Σᵢⱼ exp(β⟨xᵢ, xⱼ⟩), [...]. The logarithm stays finite where the energy would not.

    Args:
        positions: [..., n, d].
        beta: the inverse temperature β ≥ 0.
    """
    return logsumexp(finite_number("beta", beta, low=0) * _gram(positions), axis=(-2, -1))


def _gram(positions: ArrayLike) -> Floats:
    x = finite_array("positions", positions)
    if x.ndim < 2:
        raise AttnfieldError(f"positions must have shape [..., n, d], but has {list(x.shape)}")
    return x @ x.mT
