"""The clustering phase diagram over depth and β."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.particles.dynamics import Dynamics, Method, trajectories
from attnfield.simulator.particles.observables import pair_cosines
from attnfield.simulator.particles.starts import uniform_starts
from attnfield.theory.closed_forms import clustering_layer, clustering_time
from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    positive_number,
    whole_number,
)

_MOST_DEPTHS = 200


@dataclass(frozen=True, eq=False)
class PhaseDiagram:
    """Where tokens have clustered, and where theory expects them to."""

    beta: Floats
    """[B]"""
    times: Floats
    """[R], depth as layer·step."""
    clustered: Floats
    """[B, R], the share of token pairs whose cosine has reached the threshold."""
    boundary: Floats
    """[B], the time at which theory has orthogonal tokens reach it, which is the limit of high
    dimension. For "euler", inf where that is past the last layer."""


def phase_diagram(
    tokens: int,
    dimension: int,
    beta: ArrayLike,
    layers: int,
    step: float = 0.1,
    *,
    starts: int = 16,
    threshold: float = 0.999,
    softmax: bool = True,
    method: Method = "euler",
    seed: int = 0,
) -> PhaseDiagram:
    """Follow the same uniform starts under each β, measuring at up to 201 even depths.

    Args:
        tokens: their number n.
        dimension: of the space that the sphere lies in.
        beta: [B].
        layers: how many to apply.
        step: h. Layer l is at time l·h.
        starts: independent systems at each β.
        threshold: the cosine at which tokens count as clustered.
        softmax: whether a row of weights sums to 1. Otherwise it is divided by n.
        method: as in `trajectories`.
        seed: draws the starts.
    """
    betas = finite_array("beta", beta, ("B",), low=0)
    stride = -(-whole_number("layers", layers) // _MOST_DEPTHS)
    times = positive_number("step", step) * np.append(np.arange(0, layers, stride), layers)
    if method == "euler":
        boundary = step * clustering_layer(tokens, 0, betas, layers, step, threshold, softmax)
    else:
        boundary = clustering_time(tokens, 0, betas, threshold, softmax)
    x = uniform_starts(starts, tokens, dimension, seed)
    # Only cosines are measured, so coordinates within the tokens' span do.
    x = np.linalg.qr(x.mT).R.mT
    dynamics = Dynamics(softmax=softmax)
    # One β at a time bounds the memory that positions take.
    cosines = (pair_cosines(trajectories(x, b, times, step, method, dynamics)) for b in betas)
    clustered = np.array([(c >= threshold).mean(axis=(0, 2)) for c in cosines])
    return PhaseDiagram(betas, times, clustered, boundary)
