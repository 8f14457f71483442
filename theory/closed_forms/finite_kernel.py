"""The exact corpus kernel of a planted head over a Markov language, at finite length."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    probabilities,
    whole_number,
)
from attnfield.theory.core.errors import AttnfieldError

# In u = ln λ the integrand is analytic for |Im u| < π/2, so the trapezoid rule errs by about
# exp(-π²/step). It falls as λZ on the left and as exp(-λZ) on the right. All three are near 1e-15.
_LOG_STEP = 0.25
_LOG_LEFT = -35.0
_LOG_RIGHT = 3.7
_NODES_PER_CHUNK = 64


def stationary_distribution(transition: ArrayLike) -> Floats:
    """π [V], with π·transition = π.

    Args:
        transition: [V, V], row-stochastic and irreducible.
    """
    reduced = probabilities("transition", transition, ("V", "V"))
    if connected_components(reduced > 0, connection="strong")[0] > 1:
        raise AttnfieldError("transition must let every type reach every other")
    # State reduction never subtracts, so rare types keep their relative accuracy.
    for last in range(len(reduced) - 1, 0, -1):
        reduced[:last, last] /= reduced[last, :last].sum()
        reduced[:last, :last] += np.outer(reduced[:last, last], reduced[last, :last])
    weights = np.ones(len(reduced))
    for state in range(1, len(reduced)):
        weights[state] = weights[:state] @ reduced[:state, state]
    return weights / weights.sum()


def exact_kernel(
    transition: ArrayLike,
    pair_weights: ArrayLike,
    lag_weights: ArrayLike,
    context: int,
    start_weight: ArrayLike | None = None,
) -> Floats:
    """K[s, t] = E[Σⱼ Aᵢⱼ·1(τⱼ = t) | τᵢ = s], averaged over a window's text positions.

    The head is causal, with Aᵢⱼ ∝ pair_weights[τᵢ, τⱼ]·lag_weights[i - j] on text keys and
    Aᵢ₀ ∝ start_weight[τᵢ] on the start token. Weights are exponentiated logits.

    Args:
        transition: [V, V], row-stochastic. The text is drawn from its stationary chain.
        pair_weights: [V, V], query type by key type.
        lag_weights: one for each text position, from lag 0 (self). Any beyond are ignored.
        context: the window's length, with the start token if there is one.
        start_weight: a number or [V]. None means that windows have no start token.

    Returns:
        [V, V]. The mass on the start token is 1 - K.sum(1). The cost is O(context·V³).
    """
    forward = probabilities("transition", transition, ("V", "V"))
    types = len(forward)
    pair = finite_array("pair_weights", pair_weights, (types, types), low=0)
    start_tokens = int(start_weight is not None)
    positions = whole_number("context", context, low=start_tokens + 1) - start_tokens
    lag = finite_array("lag_weights", lag_weights, ("lags",), low=0)[:positions]
    if len(lag) < positions:
        raise AttnfieldError(f"lag_weights needs {positions} entries, but has {len(lag)}")
    start = finite_array("start_weight", 0 if start_weight is None else start_weight, low=0)
    if start.shape not in {(), (types,)}:
        raise AttnfieldError(f"start_weight must be a single number or have shape [{types}]")
    start = np.broadcast_to(start, types)
    if (start + lag[0] * pair.diagonal() == 0).any():
        raise AttnfieldError("lag_weights[0] or pair_weights leaves the first token with no key")

    stationary = stationary_distribution(forward)
    backward = forward.T * stationary / stationary[:, None]
    return np.array(
        [_kernel_row(s, backward, np.outer(lag, pair[s]), start[s]) for s in range(types)]
    )


def _kernel_row(query: int, backward: Floats, weights: Floats, start: float) -> Floats:
    """Integrate 1/Z = ∫ exp(-λZ) dλ over ln λ, for key `weights` [lags, V]."""
    smallest, largest = start + weights[0, query], start + weights.max(axis=1).sum()
    nodes = np.exp(np.arange(_LOG_LEFT - np.log(largest), _LOG_RIGHT - np.log(smallest), _LOG_STEP))
    chunks = np.array_split(nodes, len(nodes) // _NODES_PER_CHUNK)
    sums = [_integrand(query, backward, weights, start, chunk) for chunk in chunks]
    masses = np.sum(sums, axis=0) * _LOG_STEP / len(weights)
    if not abs(masses.sum() - 1) < 1e-10:
        raise AttnfieldError("pair_weights and lag_weights span more than float64 can integrate")
    return masses[:-1]


def _integrand(
    query: int, backward: Floats, weights: Floats, start: float, nodes: Floats
) -> Floats:
    """The mass on each type and then on the start [V + 1], summed over nodes and positions."""
    lags, types = weights.shape
    damping = np.exp(-nodes[:, None] * weights[:, None, :])
    # behind[r] sums b_r over every query position that has a key at lag r: one pass does them all.
    behind = np.ones_like(damping)
    for r in range(lags - 1, 0, -1):
        behind[r - 1] += (damping[r] * behind[r]) @ backward.T
    ahead = np.zeros((len(nodes), types))
    ahead[:, query] = nodes * np.exp(-nodes * start)
    on_start = start * (ahead * damping[0] * behind[0]).sum()
    on_types = np.zeros(types)
    for r in range(lags):
        ahead *= damping[r]
        on_types += weights[r] * (ahead * behind[r]).sum(axis=0)
        ahead = ahead @ backward
    return np.append(on_types, on_start)
