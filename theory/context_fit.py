"""Fitting the context kernel to the measured sums. It needs token ids but no model."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnfield.theory import backend
from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.context_kernel import ContextKernel
from attnfield.theory.corpus_kernel import ratio

CONVERGED_ROUNDS = 60
CHEAP_WEIGHTS = 3e7
"""Attention weights in a corpus up to which a fit iterates to convergence unasked."""
_TABLE_CHUNK = 1 << 21

Implied = Callable[[ContextKernel, bool], AttentionSums]
"""The sums, by class, that a kernel's Â gives on the fitted windows; by offset if asked."""


def fit_max_entropy(
    measured: AttentionSums,
    counts: AttentionSums,
    implied: Implied,
    rounds: int,
    shrinkage: float,
    dtype: torch.dtype,
) -> ContextKernel:
    """The maximum-entropy Â that reproduces `measured`, by iterative scaling.

    Both sums are by class. `counts` has one head, which gives 1 to every visible key.
    """
    heads, classes, _ = measured.pair.shape
    device = measured.pair.device
    step = heads
    if backend.uses_numba(device):  # Heads are independent, and a few tables fit in cache.
        step = max(backend.threads(), _TABLE_CHUNK // classes**2)
    pair = backend.zeros(heads, classes, classes, dtype=dtype, device=device)
    others = []
    for first in range(0, heads, step):
        some = slice(first, first + step)
        target = AttentionSums(*(table.to(dtype) for table in measured.of_heads(some)))
        pair[some], *rest = vars(_scale(target, counts, implied, rounds, shrinkage)).values()
        others.append(rest)
    return ContextKernel(pair, *(torch.cat(parts) for parts in zip(*others, strict=True)))


def _scale(
    measured: AttentionSums, counts: AttentionSums, implied: Implied, rounds: int, shrinkage: float
) -> ContextKernel:
    like = measured.pair
    pair, start = like.new_ones(len(like), 1, 1), torch.ones_like(measured.start)
    offset = ratio(measured.offset, counts.offset.to(like))
    by_position = ratio(measured.start_by_position, counts.start_by_position.to(like))
    own = ratio(measured.own, counts.own.to(like))

    def expected(by_offset: bool) -> AttentionSums:
        sums = implied(ContextKernel(pair, offset, own, start, by_position), by_offset)
        return AttentionSums(*(table.to(like) for table in sums))

    for remaining in reversed(range(rounds)):
        sums = expected(by_offset=False)
        exposure = sums.pair if pair.shape[1] == 1 else ratio(sums.pair, pair)
        pair = _pair_weights(measured.pair, exposure, shrinkage, pair)
        own = _class_weights(measured.own, ratio(sums.own, own), shrinkage, own)
        start = _class_weights(measured.start, ratio(sums.start, start), shrinkage, start)
        if remaining:
            sums = expected(by_offset=True)
            offset = offset * ratio(measured.offset, sums.offset)
            by_position = by_position * ratio(measured.start_by_position, sums.start_by_position)
    return ContextKernel(pair, offset, own, start, by_position)


def fit_pair_mean(
    measured: AttentionSums, counts: AttentionSums, dtype: torch.dtype
) -> ContextKernel:
    """Â ∝ the mean attention between two classes, whatever their distance."""
    heads, one = len(measured.pair), measured.pair.new_ones(())
    pair = torch.empty_like(measured.pair, dtype=dtype)
    for head, mass in enumerate(measured.pair.split(1)):
        pair[head] = _pair_weights(mass, counts.pair, 0.0, one)[0]
    return ContextKernel(
        pair,
        (counts.offset > 0).to(dtype).repeat(heads, 1),
        _class_weights(measured.own, counts.own, 0.0, one).to(dtype),
        _class_weights(measured.start, counts.start, 0.0, one).to(dtype),
        (counts.start_by_position > 0).to(dtype).repeat(heads, 1),
    )


def _pair_weights(mass: Tensor, exposure: Tensor, shrinkage: float, previous: Tensor) -> Tensor:
    """M / X, [H, C, C], drawn towards a product r[a]·c[b] that matches the margins."""
    by_query = ratio(mass.sum(2, keepdim=True), exposure.sum(2, keepdim=True), 1.0)
    by_key = ratio(mass.sum(1, keepdim=True), by_query.mT @ exposure, 1.0)
    return _shrunk(mass, exposure, by_query * by_key, shrinkage, previous)


def _class_weights(mass: Tensor, exposure: Tensor, shrinkage: float, previous: Tensor) -> Tensor:
    """M / X, [H, C], drawn towards its mean over text. The last class is the start's."""
    mean = ratio(mass[:, :-1].sum(1, keepdim=True), exposure[:, :-1].sum(1, keepdim=True), 1.0)
    return _shrunk(mass, exposure, mean, shrinkage, previous)


def _shrunk(mass: Tensor, exposure: Tensor, prior: Tensor, k: float, previous: Tensor) -> Tensor:
    """p·(M + k) / (X·p + k). With no evidence that is p, but a weight scaled to 0 stays 0."""
    top, bottom = (mass + k).mul_(prior), (exposure * prior).add_(k)
    return top.div_(bottom) if k > 0 else ratio(top, bottom, prior * (previous > 0))
