"""Compiled time stepping. Systems never interact, so the thread count cannot change a result."""

from typing import Any

import numpy as np
from numba import njit, prange

from attnfield.simulator.particles.attention import (
    Rule,
    Scratch,
    attend,
    dot,
    make_scratch,
    scale_row,
)
from attnfield.simulator.particles.lanes import LANES, lane_array, load, sqrt, store

_RK4_OFFSETS = (0.5, 0.5, 1.0)
_RK4_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


@njit(cache=True, parallel=True)
def integrate(
    starts: np.ndarray,
    betas: np.ndarray,
    counts: np.ndarray,
    steps: np.ndarray,
    rk4: bool,
    rule: Rule,
    out: np.ndarray,
) -> None:
    """Fill out [B·S, R, n, d] for `betas` [B] by `starts` [S, n, d].

    Record r is taken after counts[r] further steps of length steps[r].
    """
    for group in prange((len(out) + LANES - 1) // LANES):
        _integrate_group(starts, betas, counts, steps, rk4, rule, group * LANES, out)


@njit(cache=True)
def _integrate_group(
    starts: np.ndarray,
    betas: np.ndarray,
    counts: np.ndarray,
    steps: np.ndarray,
    rk4: bool,
    rule: Rule,
    first: int,
    out: np.ndarray,
) -> None:
    n, d = starts.shape[1:]
    x, lane_betas = lane_array(n, d), lane_array(1, 1)
    for lane in range(LANES):
        # Spare lanes repeat the last system.
        beta_index, start_index = divmod(min(first + lane, len(out) - 1), len(starts))
        lane_betas[0, 0, lane] = betas[beta_index]
        for i, k in np.ndindex(n, d):
            x[i, k, lane] = starts[start_index, i, k]
    beta, scratch = load(lane_betas, 0, 0), make_scratch(n, d)
    slope, stage, total = lane_array(n, d), lane_array(n, d), lane_array(n, d)
    for record in range(len(counts)):
        for _ in range(counts[record]):
            if rk4:
                _rk4_step(x, beta, steps[record], rule, scratch, slope, stage, total)
            else:
                attend(x, beta, rule, scratch, slope)
                _combine(1.0 if rule.residual else 0.0, x, steps[record], slope, rule.sphere, x)
        for lane in range(min(LANES, len(out) - first)):
            for i, k in np.ndindex(n, d):
                out[first + lane, record, i, k] = x[i, k, lane]


@njit(cache=True)
def _rk4_step(
    x: np.ndarray,
    beta: Any,
    step: float,
    rule: Rule,
    scratch: Scratch,
    slope: np.ndarray,
    stage: np.ndarray,
    total: np.ndarray,
) -> None:
    """Normalising each stage extends the field smoothly off the sphere, which keeps order four."""
    for index in range(4):
        point = stage if index else x
        attend(point, beta, rule, scratch, slope)
        if rule.sphere:
            _project_on_tangent(point, slope)
        last = index == 3
        so_far = total if index else x
        weight = step * _RK4_WEIGHTS[index]
        _combine(1.0, so_far, weight, slope, last and rule.sphere, x if last else total)
        if not last:
            _combine(1.0, x, step * _RK4_OFFSETS[index], slope, rule.sphere, stage)


@njit(cache=True)
def _combine(
    a: float, x: np.ndarray, b: float, y: np.ndarray, normalise: bool, out: np.ndarray
) -> None:
    """out = a·x + b·y, with unit rows if asked."""
    n, d = x.shape[:2]
    for i in range(n):
        for k in range(d):
            store(out, i, k, a * load(x, i, k) + b * load(y, i, k))
    if normalise:
        for i in range(n):
            scale_row(out, i, 1.0 / sqrt(dot(out, i, out, i)))


@njit(cache=True)
def _project_on_tangent(x: np.ndarray, slope: np.ndarray) -> None:
    n, d = x.shape[:2]
    for i in range(n):
        radial = dot(x, i, slope, i)
        for k in range(d):
            store(slope, i, k, load(slope, i, k) - radial * load(x, i, k))
