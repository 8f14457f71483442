"""The simulation of each particle closed form, with its name and its leading arguments."""

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.particles.dynamics import Dynamics, trajectories
from attnfield.simulator.particles.observables import pair_cosines
from attnfield.simulator.particles.starts import equiangular_start, gaussian_starts
from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    positive_number,
    whole_number,
)


def simulate_flow_cosine(
    tokens: int,
    cosine: float,
    beta: ArrayLike,
    times: ArrayLike,
    softmax: bool = True,
    *,
    step: float = 0.01,
) -> Floats:
    """`flow_cosine`, [*beta.shape, R]: the mean cosine of an equiangular start, by RK4.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        times: [R], from 0 upwards.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
        step: the longest step of the integrator.
    """
    start = equiangular_start(tokens, cosine)
    return _mean_cosine(trajectories(start, beta, times, step, "rk4", Dynamics(softmax=softmax)))


def simulate_layer_cosine(
    tokens: int,
    cosine: float,
    beta: ArrayLike,
    layers: int,
    step: float = 0.1,
    softmax: bool = True,
) -> Floats:
    """`layer_cosine`, [*beta.shape, layers + 1]: the mean cosine of an equiangular start.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        layers: how many to apply.
        step: h. Layer l is at time l·h.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
    """
    times = positive_number("step", step) * np.arange(whole_number("layers", layers, low=0) + 1)
    start = equiangular_start(tokens, cosine)
    return _mean_cosine(trajectories(start, beta, times, step, "euler", Dynamics(softmax=softmax)))


def simulate_causal_pair_cosine(
    cosine: float, beta: ArrayLike, times: ArrayLike, *, step: float = 0.01
) -> Floats:
    """`causal_pair_cosine`, [*beta.shape, R], by RK4.

    Args:
        cosine: ρ at the start.
        beta: the inverse temperature β ≥ 0, a number or an array.
        times: [R], from 0 upwards.
        step: the longest step of the integrator.
    """
    start = equiangular_start(2, cosine)
    return _mean_cosine(trajectories(start, beta, times, step, "rk4", Dynamics(causal=True)))


def simulate_scaled_cosine(tokens: int, cosine: float, gamma: ArrayLike) -> Floats:
    """`scaled_cosine`, [*gamma.shape]: the mean cosine of an equiangular start.

    Args:
        tokens: their number n.
        cosine: ρ at the start.
        gamma: γ ≥ 0, a number or an array.
    """
    start = equiangular_start(tokens, cosine)
    beta = finite_array("gamma", gamma, low=0) * np.log(tokens)
    paths = trajectories(start, beta, [1], step=1, dynamics=Dynamics(residual=False))
    return _mean_cosine(paths)[..., 0]


def simulate_gaussian_closure(
    mean: ArrayLike,
    covariance: ArrayLike,
    logit_matrix: ArrayLike,
    value_matrix: ArrayLike,
    times: ArrayLike,
    *,
    tokens: int = 512,
    starts: int = 8,
    step: float = 0.05,
    seed: int = 0,
) -> tuple[Floats, Floats]:
    """`gaussian_closure`: the means [S, R, d] and covariances [S, R, d, d] of S finite clouds.

    A finite cloud moves no faster than its farthest token allows, so it grows at most
    exponentially, even where the closure blows up.

    Args:
        mean: m at time 0, [d].
        covariance: Σ at time 0, [d, d].
        logit_matrix: A, [d, d].
        value_matrix: V, [d, d].
        times: [R], from 0 upwards.
        tokens: in each cloud.
        starts: the number of clouds, S.
        step: the longest step of the integrator.
        seed: draws them.
    """
    cloud = gaussian_starts(starts, whole_number("tokens", tokens, low=2), mean, covariance, seed)
    square = (cloud.shape[-1],) * 2
    dynamics = Dynamics(
        sphere=False,
        query=finite_array("logit_matrix", logit_matrix, square),
        value=finite_array("value_matrix", value_matrix, square),
    )
    paths = trajectories(cloud, 1.0, times, step, "rk4", dynamics)
    means = paths.mean(axis=-2)
    centred = paths - means[..., None, :]
    return means, centred.mT @ centred / (tokens - 1)


def _mean_cosine(paths: Floats) -> Floats:
    return pair_cosines(paths[..., 0, :, :, :]).mean(axis=-1)
