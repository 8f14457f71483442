"""Tokens as interacting particles: describe the dynamics, then follow a batch of systems."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.particles.attention import Rule
from attnfield.simulator.particles.integrators import integrate
from attnfield.theory.backends.cpu.threads import start_pool
from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    increasing_times,
    positive_number,
)
from attnfield.theory.core.errors import AttnfieldError

type Method = Literal["euler", "rk4"]

# RK4 damps a decaying mode only while step·rate stays below this.
_RK4_STABILITY_LIMIT = 2.785
_MOST_STEPS = 2.0**53


@dataclass(frozen=True, eq=False)
class Dynamics:
    """Each token moves by Σⱼ Aᵢⱼ·V xⱼ, with Aᵢⱼ ∝ exp(β⟨Q xᵢ, K xⱼ⟩).

    Args:
        softmax: rows of A sum to 1. Otherwise the exponentials are divided by n, which needs
            the sphere.
        causal: token i sees only j ≤ i.
        sphere: tokens are normalised at the start and after every step.
        residual: a step adds to x. Otherwise it replaces x, which has no continuous limit.
        query: Q, [r, d]. None is the identity.
        key: K, [r, d]. None is the identity.
        value: V, [d, d]. None is the identity.
    """

    softmax: bool = True
    causal: bool = False
    sphere: bool = True
    residual: bool = True
    query: ArrayLike | None = None
    key: ArrayLike | None = None
    value: ArrayLike | None = None


PLAIN = Dynamics()


def trajectories(
    starts: ArrayLike,
    beta: ArrayLike,
    times: ArrayLike,
    step: float = 0.1,
    method: Method = "euler",
    dynamics: Dynamics = PLAIN,
) -> Floats:
    """Positions [*beta.shape, S, R, n, d] of every start under every β, at each time.

    Args:
        starts: [S, n, d].
        beta: the inverse temperature β ≥ 0, a number or an array.
        times: [R], from 0 upwards. Each gap is cut into equal steps no longer than `step`.
        step: h. Layer l is at time l·h.
        method: "euler" is a transformer's layer, x ← normalise(x + h·attention). "rk4" follows
            the continuous limit to fourth order.
        dynamics: the rule. By default, softmax attention on the sphere with identity matrices.

    Raises:
        AttnfieldError: on bad input, and if a position stops being finite.
    """
    x = finite_array("starts", starts, ("S", "n", "d"))
    betas = finite_array("beta", beta, low=0)
    instants = increasing_times(times)
    counts, steps = _schedule(instants, positive_number("step", step))
    rule = _rule(dynamics, x.shape[-1])
    _check_method(method, rule, betas.max(), steps.max())
    if rule.sphere:
        x = _normalised(x)
    basis = None
    if x.shape[2] > x.shape[1] and not (rule.logit_matrix.size or rule.value_matrix.size):
        # Tokens stay in their own span, so n coordinates do.
        basis, triangle = np.linalg.qr(x.mT)
        x = triangle.mT

    paths = np.empty((betas.size * len(x), len(instants), *x.shape[1:]))
    start_pool()
    integrate(x.copy(), betas.flatten(), counts, steps, method == "rk4", rule, paths)
    paths = paths.reshape(*betas.shape, len(x), *paths.shape[1:])
    _report_blow_up(paths, betas, instants)
    return paths if basis is None else paths @ basis.mT[:, None]


def _schedule(times: Floats, step: float) -> tuple[np.ndarray, Floats]:
    """The number and the length of the steps before each time."""
    if times[-1] > step * _MOST_STEPS:
        raise AttnfieldError("step is too short to reach the last of the times")
    gaps = np.diff(times, prepend=0)
    # A gap that is a whole number of steps, up to rounding, must not gain one more.
    counts = np.ceil(gaps / step * (1 - 1e-7))
    return counts.astype(np.int64), gaps / np.maximum(counts, 1)


def _rule(dynamics: Dynamics, d: int) -> Rule:
    logit_matrix = value_matrix = np.empty((0, 0))
    query, key = dynamics.query, dynamics.key
    if query is not None or key is not None:
        rank = d if key is None else "r"
        q = np.eye(d) if query is None else finite_array("query", query, (rank, d))
        k = np.eye(d) if key is None else finite_array("key", key, q.shape)
        logit_matrix = k.T @ q
    if dynamics.value is not None:
        value_matrix = finite_array("value", dynamics.value, (d, d)).copy()
    flags = (dynamics.softmax, dynamics.causal, dynamics.sphere, dynamics.residual)
    if not (dynamics.softmax or dynamics.sphere):
        raise AttnfieldError("softmax=False needs sphere=True, or nothing bounds the weights")
    return Rule(logit_matrix, value_matrix, *map(bool, flags))


def _check_method(method: Method, rule: Rule, beta: float, step: float) -> None:
    if method not in ("euler", "rk4"):
        raise AttnfieldError(f"method must be 'euler' or 'rk4', not {method!r}")
    if method == "rk4" and not rule.residual:
        raise AttnfieldError("method 'rk4' needs residual=True: there is no flow without it")
    if method == "rk4" and not rule.softmax:
        # An unstable step would stay on the sphere and look like a result.
        logit_gain, value_gain = (
            np.linalg.norm(matrix, 2) if matrix.size else 1.0
            for matrix in (rule.logit_matrix, rule.value_matrix)
        )
        limit = _RK4_STABILITY_LIMIT * np.exp(-beta * logit_gain)
        if step * value_gain > limit:
            raise AttnfieldError(
                f"step must be below {limit / value_gain:.3g} for 'rk4' without softmax "
                f"at beta={beta:g}, where clusters contract at rate e^beta"
            )


def _normalised(x: Floats) -> Floats:
    largest = np.abs(x).max(axis=-1, keepdims=True)
    if not largest.all():
        raise AttnfieldError("starts holds a zero vector, which has no place on the sphere")
    x = x / largest
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _report_blow_up(paths: Floats, betas: Floats, times: Floats) -> None:
    # NaN and infinity never turn finite again, so the last record tells.
    if np.isfinite(paths[..., -1, :, :]).all():
        return
    broken = ~np.isfinite(paths).all(axis=(-2, -1)).reshape(betas.size, -1, len(times))
    record, beta, start = np.argwhere(np.moveaxis(broken, -1, 0))[0]
    raise AttnfieldError(
        f"start {start} blew up by time {times[record]:g} at beta={betas.flat[beta]:g}: "
        "a token overflowed, or was zero when normalised"
    )
