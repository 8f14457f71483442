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


@njit(cache=True, forceinline=True)
def _cosines_with_earlier(x: np.ndarray, i: int, out: np.ndarray) -> None:
    """outⱼ = ⟨xᵢ, xⱼ⟩ for j < i, four at a time so that they share the loads of xᵢ."""
    blocked = i - i % 4
    for j in range(0, blocked, 4):
        first = second = third = fourth = spread(0.0)
        for k in range(x.shape[1]):
            own = load(x, i, k)
            first += own * load(x, j, k)
            second += own * load(x, j + 1, k)
            third += own * load(x, j + 2, k)
            fourth += own * load(x, j + 3, k)
        store(out, j, 0, first)
        store(out, j + 1, 0, second)
        store(out, j + 2, 0, third)
        store(out, j + 3, 0, fourth)
    for j in range(blocked, i):
        store(out, j, 0, dot(x, i, x, j))


@njit(cache=True, forceinline=True)
def _logit(beta: Any, cosines: np.ndarray, j: int) -> Any:
    # Rounding can lift a cosine above 1, which an extreme β would turn into overflow.
    return minimum(beta * load(cosines, j, 0) - beta, spread(0.0))


@njit(cache=True, forceinline=True)
def _keep(weight: Any, j: int, weights: np.ndarray, totals: np.ndarray) -> Any:
    """Note the weight shared with token j, and add it to that token's total."""
    store(weights, j, 0, weight)
    store(totals, j, 0, load(totals, j, 0) + weight)
    return weight


@njit(cache=True, forceinline=True)
def _exchange(weight: Any, own: Any, x: np.ndarray, j: int, k: int, out: np.ndarray) -> Any:
    """Give token j its share of coordinate k, and return the share that it gives back."""
    received = weight * load(x, j, k)
    store(out, j, k, load(out, j, k) + weight * own)
    return received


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
    for i in range(n):
        _cosines_with_earlier(x, i, weights)
        total = spread(1.0)
        # Two keys to a pass, so that their exponentials overlap.
        for j in range(0, i - 1, 2):
            first, second = exp(_logit(beta, weights, j)), exp(_logit(beta, weights, j + 1))
            total += _keep(first, j, weights, totals) + _keep(second, j + 1, weights, totals)
        if i % 2:
            total += _keep(exp(_logit(beta, weights, i - 1)), i - 1, weights, totals)
        store(totals, i, 0, total)
        # Two coordinates to a pass halve the short loops and overlap their chains of sums.
        for k in range(0, d - 1, 2):
            own, own_next = load(x, i, k), load(x, i, k + 1)
            mixed, mixed_next = own, own_next
            for j in range(i):
                weight = load(weights, j, 0)
                mixed += _exchange(weight, own, x, j, k, out)
                mixed_next += _exchange(weight, own_next, x, j, k + 1, out)
            store(out, i, k, mixed)
            store(out, i, k + 1, mixed_next)
        if d % 2:
            own = mixed = load(x, i, d - 1)
            for j in range(i):
                mixed += _exchange(load(weights, j, 0), own, x, j, d - 1, out)
            store(out, i, d - 1, mixed)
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
