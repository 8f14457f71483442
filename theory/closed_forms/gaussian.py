"""A Gaussian cloud of tokens under attention with no norm stays Gaussian."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp

from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    gaussian_moments,
    increasing_times,
)
from attnfield.theory.core.errors import AttnfieldError


def gaussian_closure(
    mean: ArrayLike,
    covariance: ArrayLike,
    logit_matrix: ArrayLike,
    value_matrix: ArrayLike,
    times: ArrayLike,
) -> tuple[Floats, Floats]:
    """The mean [R, d] and covariance [R, d, d] of a cloud, for logits ⟨Ax, y⟩ and values Vy.

    m' = V(I + ΣA)m and Σ' = VΣAΣ + its transpose.

    Args:
        mean: m at time 0, [d].
        covariance: Σ at time 0, [d, d].
        logit_matrix: A, [d, d].
        value_matrix: V, [d, d].
        times: [R], from 0 upwards.

    Raises:
        AttnfieldError: if the solution blows up before the last time. The message says when.
    """
    centre, spread = gaussian_moments(mean, covariance)
    d = len(centre)
    a = finite_array("logit_matrix", logit_matrix, (d, d))
    v = finite_array("value_matrix", value_matrix, (d, d))
    instants = increasing_times(times)

    def derivative(time: float, state: Floats) -> Floats:
        m, sigma = state[:d], state[d:].reshape(d, d)
        drift = v @ sigma @ a
        growth = drift @ sigma
        return np.append((v + drift) @ m, growth + growth.T)

    with np.errstate(over="ignore", invalid="ignore"):
        solution = solve_ivp(
            derivative,
            (0, instants[-1]),
            np.append(centre, spread),
            method="DOP853",
            dense_output=True,
            rtol=1e-12,
            atol=1e-14 * (np.abs(spread).max() or 1),
        )
    if not solution.success:
        raise AttnfieldError(f"the Gaussian blows up at time {solution.t[-1]:.6g}: shorten times")
    states = solution.sol(instants).T
    return states[:, :d], states[:, d:].reshape(-1, d, d)
