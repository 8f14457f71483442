"""Letting a noisy band of a baseline lean on its neighbours.

One burst of a seldom active head can triple the mean of a narrow band. With y the measured means
and v their relative variances, the smoothed means μ minimise

    Σ 2·(y/μ + log μ) / v  +  ∫ (d² log μ / d(log position)²)² / BEND²

The first term is a Gamma likelihood, which averages the y and not their logarithms, so bursts count
in full. A precise band stays as it is, and so does a bend too sharp to be noise.
"""

import torch
from torch import Tensor

from attnfield.theory.core.bands import band_places

BEND = 0.5
"""How much the power of the position is expected to change as the position grows e-fold."""
_ROUNDS, _LEAST_VARIANCE, _FADING, _SIGNIFICANT = 6, 1e-10, 0.7, 2.5


def smoothed(means: Tensor, variances: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """μ [H, bands], and d log μ / d log y [H, bands, bands], which carries the errors of y over.

    Args:
        means: y, [H, bands], none negative. Position 0 is a band of its own, and is left alone.
        variances: v, [H, bands].
        context: T.
    """
    # A band's own variance is too small just when it has missed a burst.
    bands = torch.arange(means.shape[1] - 1, device=means.device)
    nearness = (-_FADING * (bands[:, None] - bands).abs().to(means)).softmax(0)
    own = (variances + _LEAST_VARIANCE).log()
    variances = torch.cat([own[:, :1], own[:, 1:] @ nearness], dim=1).exp()
    variances = variances.where((means[:, 1:] > 0).all(1, keepdim=True), _LEAST_VARIANCE)
    logs = measured = means.where(means > 0, 1).log()
    bends = _bends(context).to(means)
    real = (measured @ bends.T).square() - _SIGNIFICANT**2 * variances @ bends.T.square()
    penalty = bends.T / (BEND**2 + real.clamp_min(0))[:, None] @ bends
    for _ in range(_ROUNDS):
        excess = (measured - logs).exp()
        curvature = penalty + torch.diag_embed(excess.clamp_min(1) / variances)
        downhill = (excess - 1) / variances - torch.linalg.vecdot(penalty, logs[:, None])
        logs = logs + torch.linalg.solve(curvature, downhill)
    weights = torch.diag_embed(1 / variances)
    return logs.exp() * (means > 0), torch.linalg.solve(penalty + weights, weights)


def _bends(context: int) -> Tensor:
    """[bands - 3, bands]: second differences, whose squares add up to the integral."""
    places = band_places(context)
    steps = places[1:].diff()[:, None]
    slopes = torch.eye(len(places), dtype=places.dtype)[1:].diff(dim=0) / steps
    return slopes.diff(dim=0) / ((steps[1:] + steps[:-1]) / 2).sqrt()
