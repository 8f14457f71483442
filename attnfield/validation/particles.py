"""Particle dynamics against their closed forms."""

from collections.abc import Iterator

import numpy as np

from attnfield.simulator import particles
from attnfield.theory import closed_forms
from attnfield.validation.check import (
    EXACT_TOLERANCE,
    Check,
    mean_check,
    rate_check,
    worst_entry,
)


def particle_checks(seed: int) -> Iterator[Check]:
    rng = np.random.default_rng(seed)
    for checks in (_layers, _flow, _causal, _critical_scaling, _gaussian_closure):
        yield from checks(rng)


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


def _layers(rng: np.random.Generator) -> Iterator[Check]:
    for name, softmax in (("softmax", True), ("unnormalised", False)):
        setting = (32, rng.uniform(0, 0.3), [0, *rng.uniform(1, 9, 6), 1000], 200, 0.1, softmax)
        yield worst_entry(
            f"particles: exact layer step, {name}",
            closed_forms.layer_cosine(*setting),
            particles.simulate_layer_cosine(*setting),
        )

    beta = rng.uniform(1, 5)
    starts = particles.uniform_starts(8, 16, 3, _draw_seed(rng))
    energy = particles.log_energy(particles.trajectories(starts, beta, 0.1 * np.arange(100)), beta)
    largest_fall = float(np.maximum(-np.diff(energy).min(), 0))
    yield Check("particles: energy never falls", 0, largest_fall, EXACT_TOLERANCE)

    # The phase boundary assumes orthogonal tokens, which random ones approach.
    dimensions, predicted = [64, 256, 1024], closed_forms.layer_cosine(8, 0, 2.0, 20)[-1]
    errors = []
    for dimension in dimensions:
        starts = particles.uniform_starts(256, 8, dimension, _draw_seed(rng))
        cosines = particles.pair_cosines(particles.trajectories(starts, 2.0, [2.0]))
        errors.append(np.sqrt(np.mean((cosines - predicted) ** 2)))
    yield rate_check("particles: random starts near the phase curve in d", -0.5, dimensions, errors)


def _flow(rng: np.random.Generator) -> Iterator[Check]:
    for name, softmax in (("softmax", True), ("unnormalised", False)):
        setting = (8, rng.uniform(0, 0.3), rng.uniform(0, 2, 8), [0.25, 0.5, 1, 2], softmax)
        # RK4 errs by the order of (rate·step)⁴, and no rate here is above e².
        yield worst_entry(
            f"particles: continuous limit, {name}",
            closed_forms.flow_cosine(*setting),
            particles.simulate_flow_cosine(*setting, step=2e-4),
        )

    start = (8, rng.uniform(0, 0.3), rng.uniform(1, 3))
    times, counts = [0.5, 1, 1.5, 2], np.array([32, 64, 128])
    exact = closed_forms.flow_cosine(*start, times)
    euler = [particles.simulate_layer_cosine(*start, 4 * c, 0.5 / c)[c::c] for c in counts]
    rk4 = [particles.simulate_flow_cosine(*start, times, step=1 / c) for c in counts]
    for name, order, runs in (("Euler", 1, euler), ("RK4", 4, rk4)):
        errors = np.linalg.norm(np.array(runs) - exact, axis=1)
        yield rate_check(f"particles: order of {name}", order, 1 / counts, errors)


def _causal(rng: np.random.Generator) -> Iterator[Check]:
    setting = (rng.uniform(-0.5, 0.5), rng.uniform(0, 5, 8), [1, 2, 4, 8])
    yield worst_entry(
        "particles: causal pair",
        closed_forms.causal_pair_cosine(*setting),
        particles.simulate_causal_pair_cosine(*setting, step=1e-3),
    )

    # Near consensus, token i relaxes at rate 1 - 1/i, so the second is slowest: e^(-t/2).
    starts, times = particles.uniform_starts(8, 8, 8, _draw_seed(rng)), np.array([30, 35, 40])
    paths = particles.trajectories(starts, 1.0, times, 0.1, "rk4", particles.Dynamics(causal=True))
    distances = np.linalg.norm(paths - starts[:, None, :1], axis=-1).max(axis=(0, 2))
    yield rate_check("particles: causal tokens join the first", -0.5, np.exp(times), distances)


def _critical_scaling(rng: np.random.Generator) -> Iterator[Check]:
    cosine = rng.uniform(0.3, 0.7)
    gammas = np.array([0.5, 1, 2]) / (1 - cosine)
    yield worst_entry(
        "particles: scaled layer, exact",
        closed_forms.scaled_cosine(64, cosine, gammas),
        particles.simulate_scaled_cosine(64, cosine, gammas),
    )

    # At these three γ the limit is approached as 1/n. Below the critical one the next term is only
    # n^(-1/2) smaller, so that rate is read from the exact form, at sizes too large to simulate.
    limits = closed_forms.scaled_cosine_limit(cosine, gammas)
    large, small = [10**4, 10**5, 10**6], [64, 128, 256]
    below = [abs(closed_forms.scaled_cosine(n, cosine, gammas[0]) - limits[0]) for n in large]
    yield rate_check("particles: scaling limit, below critical", -1, large, below)
    errors = np.abs([particles.simulate_scaled_cosine(n, cosine, gammas) - limits for n in small])
    yield rate_check("particles: scaling limit, critical", -1, small, errors[:, 1])
    yield rate_check("particles: scaling limit, above critical", -1, small, errors[:, 2])


def _gaussian_closure(rng: np.random.Generator) -> Iterator[Check]:
    # No two of the matrices commute, so a transposed or misplaced one shows.
    mean, covariance = [0.5, -0.3], [[0.5, 0.2], [0.2, 0.3]]
    setting = (mean, covariance, [[-0.5, 0.6], [-0.2, -0.3]], [[0.8, -0.5], [0.3, 0.6]], [0.5])
    predicted = _flatten(closed_forms.gaussian_closure(*setting))

    def clouds(tokens: int, starts: int) -> np.ndarray:
        return _flatten(
            particles.simulate_gaussian_closure(
                *setting, tokens=tokens, starts=starts, step=0.25, seed=_draw_seed(rng)
            )
        )

    # The bias is of order 1/n, well below a standard error of order (n·starts)^(-1/2).
    yield mean_check("particles: Gaussian closure", predicted, clouds(1024, 64))
    sizes = [16, 64, 256]
    errors = [np.sqrt(np.mean((clouds(n, 512) - predicted) ** 2)) for n in sizes]
    yield rate_check("particles: Gaussian closure, rate in n", -0.5, sizes, errors)


def _flatten(moments: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    means, covariances = moments
    return np.concatenate([means, covariances.reshape(*means.shape[:-1], -1)], axis=-1)
