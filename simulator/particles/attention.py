"""Compiled attention over particles. Positions are [n, d, LANES], one system to a lane."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from attnfield.simulator.particles.lanes import (
    exp,
    lane_array,
    load,
    maximum,
    minimum,
    spread,
    store,
)

# Past this, an unnormalised output swamps the residual, and its square is still finite.
_LARGEST_LOG_SCALE = 300.0


class Rule(NamedTuple):
    """`Dynamics` as the kernels take it. An empty matrix stands for the identity."""

    logit_matrix: np.ndarray
    value_matrix: np.ndarray
    softmax: bool
    causal: bool
    sphere: bool
    residual: bool


class Scratch(NamedTuple):
    weights: np.ndarray
    totals: np.ndarray
    queries: np.ndarray
    values: np.ndarray


@njit(cache=True)
def make_scratch(n: int, d: int) -> Scratch:
    return Scratch(lane_array(n, 1), lane_array(n, 1), lane_array(n, d), lane_array(n, d))


@njit(cache=True, forceinline=True)
def dot(x: np.ndarray, i: int, y: np.ndarray, j: int) -> Any:
    """⟨xᵢ, yⱼ⟩ in each lane."""
    total = load(x, i, 0) * load(y, j, 0)
    for k in range(1, x.shape[1]):
        total += load(x, i, k) * load(y, j, k)
    return total


@njit(cache=True, forceinline=True)
def scale_row(x: np.ndarray, i: int, factor: Any) -> None:
    for k in range(x.shape[1]):
        store(x, i, k, load(x, i, k) * factor)


@njit(cache=True)
def attend(x: np.ndarray, beta: Any, rule: Rule, scratch: Scratch, out: np.ndarray) -> None:
    """outᵢ = Σⱼ exp(β⟨Axᵢ, xⱼ⟩)·Vxⱼ, over the sum of the weights (softmax) or over n."""
    if rule.sphere and not (rule.causal or rule.logit_matrix.size or rule.value_matrix.size):
        _attend_symmetric(x, beta, rule.softmax, scratch.weights, scratch.totals, out)
    else:
        queries = _transformed(rule.logit_matrix, x, scratch.queries)
        values = _transformed(rule.value_matrix, x, scratch.values)
        _attend_general(queries, x, values, beta, rule.softmax, rule.causal, scratch.weights, out)


@njit(cache=True, forceinline=True)
def _row_scale(softmax: bool, total: Any, shift: Any, n: int) -> Any:
    """What a row is multiplied by, when `shift` was taken off its logits."""
    return 1.0 / total if softmax else exp(minimum(shift, spread(_LARGEST_LOG_SCALE))) * (1 / n)


@njit(cache=True)
def _attend_symmetric(
    x: np.ndarray,
    beta: Any,
    softmax: bool,
    weights: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """On the sphere every row's largest logit is its own, β, so one exp serves i → j and j → i."""
    n, d = x.shape[:2]
    zero = spread(0.0)
    for i in range(n):
        for j in range(i):
            # Rounding can lift a cosine above 1, which an extreme β would turn into overflow.
            store(weights, j, 0, minimum(beta * dot(x, i, x, j) - beta, zero))
        total = spread(1.0)
        for j in range(i):
            weight = exp(load(weights, j, 0))
            store(weights, j, 0, weight)
            store(totals, j, 0, load(totals, j, 0) + weight)
            total += weight
        store(totals, i, 0, total)
        for k in range(d):
            own = mixed = load(x, i, k)
            for j in range(i):
                weight = load(weights, j, 0)
                mixed += weight * load(x, j, k)
                store(out, j, k, load(out, j, k) + weight * own)
            store(out, i, k, mixed)
    for i in range(n):
        scale_row(out, i, _row_scale(softmax, load(totals, i, 0), beta, n))


@njit(cache=True)
def _attend_general(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    beta: Any,
    softmax: bool,
    causal: bool,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    n, d = keys.shape[:2]
    for i in range(n):
        visible = i + 1 if causal else n
        largest = spread(-np.inf)
        for j in range(visible):
            score = dot(queries, i, keys, j)
            store(weights, j, 0, score)
            largest = maximum(largest, score)
        total = spread(0.0)
        for j in range(visible):
            weight = exp(beta * (load(weights, j, 0) - largest))
            store(weights, j, 0, weight)
            total += weight
        scale = _row_scale(softmax, total, beta * largest, n)
        for k in range(d):
            mixed = spread(0.0)
            for j in range(visible):
                mixed += load(weights, j, 0) * load(values, j, k)
            store(out, i, k, scale * mixed)


@njit(cache=True)
def _transformed(matrix: np.ndarray, x: np.ndarray, out: np.ndarray) -> np.ndarray:
    if not matrix.size:
        return x
    n, d = x.shape[:2]
    for i in range(n):
        for row in range(d):
            total = spread(0.0)
            for k in range(d):
                total += matrix[row, k] * load(x, i, k)
            store(out, i, row, total)
    return out
