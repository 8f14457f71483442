"""Scores of predicted centroids against measured ones, and 95% intervals."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import gammaincinv, stdtrit
lazy from scipy.stats import binomtest, rankdata

from attnfield.theory.core.documents import document_groups

_NEARLY_ONE, _MOST_FALL, _FEW = 1 - 1e-6, 1.5, 3
MOST_GROUPS = 64
"""Of documents, that a jackknife leaves out in turn."""


class Interval(NamedTuple):
    """An estimate with its 95% interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Noise(NamedTuple):
    """The variance that one source adds to an estimate, and its degrees of freedom."""

    variance: np.ndarray
    freedom: np.ndarray

    @classmethod
    def of(cls, terms: np.ndarray) -> Noise:
        """From independent terms [..., G] whose squares add up to the variance.

        Where a few terms make up most of it, the variance is itself less certain: it has as many
        degrees of freedom as the χ² with the same scatter. One term gives NaN.
        """
        count = terms.shape[-1]
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            variance = np.square(terms).sum(-1)
            scatter = np.square(np.square(terms) / variance[..., None]).sum(-1) - 1 / count
            freedom = np.fmin(count - 1, 2 / np.maximum(scatter, 0))
        return cls(variance if count > 1 else variance * np.nan, freedom)


def margin(*sources: Noise) -> np.ndarray:
    """Half the width of a 95% interval: Student's t, with Welch's degrees of freedom."""
    variance = sum(source.variance for source in sources)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        freedom = 1 / sum((source.variance / variance) ** 2 / source.freedom for source in sources)
        return np.where(variance == 0, 0, stdtrit(freedom, 0.975) * np.sqrt(variance))


def jackknife_terms(left_out: np.ndarray) -> np.ndarray:
    """Terms for `Noise.of`, from the estimates without each of G groups, [..., G]."""
    with np.errstate(invalid="ignore"):  # A control that diverged scores NaN.
        return (left_out - left_out.mean(-1, keepdims=True)) * (1 - 1 / left_out.shape[-1]) ** 0.5


def log_jackknife_terms(left_out: Tensor, dim: int = -1) -> Tensor:
    """The same for the logarithm of an estimate that is never negative, with groups along `dim`.

    Without the one group that holds nearly all of a sum its logarithm is unbounded, so is limited.
    """
    logs = (left_out / left_out.mean(dim, keepdim=True)).log().nan_to_num(0).clamp_min(-_MOST_FALL)
    return (logs - logs.mean(dim, keepdim=True)) * (1 - 1 / left_out.shape[dim]) ** 0.5


def mean_interval(
    samples: np.ndarray, documents: np.ndarray | None = None, weights: np.ndarray | None = None
) -> Interval:
    """The mean over the last axis, with a jackknife interval. One sample gives it NaN for ends.

    Args:
        samples: [..., N].
        documents: [N], equal for samples from one document. By default all are independent.
        weights: [N], such as the tokens that each sample is a mean of. By default equal.
    """
    count = samples.shape[-1]
    weights = np.ones(count) if weights is None else np.asarray(weights, dtype=float)
    groups = document_groups(np.arange(count) if documents is None else documents, MOST_GROUPS)
    others = weights[:, None] * (groups[:, None] != np.arange(groups.max() + 1))
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        mean, left_out = samples @ weights / weights.sum(), samples @ others / others.sum(0)
        half = margin(Noise.of(jackknife_terms(left_out)))
        return Interval(mean, mean - half, mean + half)


def centred_cosines(predicted: Tensor, measured: Tensor) -> Tensor:
    """cos(μ̂ - mean μ̂, μ - mean μ) for each type, [..., types, w] -> [..., types]."""
    one, other = (x.double() - x.double().mean(-2, keepdim=True) for x in (predicted, measured))
    return torch.cosine_similarity(one, other, dim=-1, eps=1e-30)


def relative_errors(predicted: Tensor, measured: Tensor) -> Tensor:
    """‖μ̂ - μ‖ / ‖μ‖ for each type, [..., types, w] -> [..., types]."""
    return (predicted.double() - measured).norm(dim=-1) / measured.double().norm(dim=-1)


def rank_correlation(x: np.ndarray, y: np.ndarray) -> Interval:
    """Spearman's correlation, with a jackknife interval on Fisher's scale.

    Args:
        x: [levels, items]. An item is left out with all its levels.
        y: the same shape.
    """

    def correlation(items: np.ndarray) -> float:
        one, other = (torch.from_numpy(rankdata(side[:, items])) for side in (x, y))
        return float(torch.cosine_similarity(one - one.mean(), other - other.mean(), dim=0))

    groups = document_groups(np.arange(x.shape[1]), MOST_GROUPS)
    found = np.array([correlation(groups != group) for group in range(-1, groups.max() + 1)])
    fisher = np.arctanh(found.clip(-_NEARLY_ONE, _NEARLY_ONE))
    # A few items whose levels happen not to overlap show no scatter, so there is a least variance.
    noise = Noise.of(jackknife_terms(fisher[1:]))
    half = margin(noise._replace(variance=np.maximum(noise.variance, 0.25 / x.size)))
    low, high = np.tanh([fisher[0] - half, fisher[0] + half])
    return Interval(*np.array([found[0], min(low, found[0]), max(high, found[0])]))


def wilson_interval(successes: int, trials: int) -> Interval:
    """A proportion, with an interval that stays honest at 0 and 1, where a jackknife's is empty.

    With only a few successes or failures Wilson's bound is too near, and gives way to Poisson's.
    """
    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    if 0 < successes <= _FEW:
        low = min(low, gammaincinv(successes, 0.05) / trials)
    if 0 < trials - successes <= _FEW:
        high = max(high, 1 - gammaincinv(trials - successes, 0.05) / trials)
    return Interval(*np.array([successes / trials, low, high]))
