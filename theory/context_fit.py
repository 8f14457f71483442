"""Fitting the context kernel to the measured sums. It needs token ids but no model."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory import memory
from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.context_kernel import ContextKernel
from attnfield.theory.ratio import ratio
from attnfield.theory.shard import Shard
from attnfield.theory.type_table import TypeTable
from attnfield.theory.windows import Windows, batches

CONVERGED_ROUNDS = 60
CHEAP_WEIGHTS = 3e7
"""Attention weights in a corpus up to which a fit iterates to convergence unasked."""


class FittedText(NamedTuple):
    """The windows that the sums were measured on, of which this process takes its shard."""

    types: TypeTable
    windows: Windows
    causal: bool
    shard: Shard

    def implied(self, kernel: ContextKernel, by_offset: bool) -> AttentionSums:
        """The sums, by class, that a kernel's Â gives on these windows; by offset if asked."""
        classes, device = self.types.class_count, kernel.pair.device
        context = self.windows.shape[1]
        sums = AttentionSums.zeros(len(kernel.pair), classes, classes, context, device)
        for tokens in batches(self.shard.of(self.windows), 1 << 17):
            labels = self.types.labels(tokens.to(device), self.causal)
            sums.add(kernel.tiles(labels), labels._replace(rows=labels.classes), by_offset)
        for table in sums:
            self.shard.add_up(table)
        return sums


def by_class(sums: AttentionSums, types: TypeTable) -> AttentionSums:
    """With the queries' types pooled into classes, as both fits take their sums."""

    def pooled(table: Tensor) -> Tensor:
        return types.pool(table.T.contiguous()).T.contiguous()

    return sums._replace(own=pooled(sums.own), start=pooled(sums.start))


def fit_max_entropy(
    measured: AttentionSums,
    counts: AttentionSums,
    text: FittedText,
    rounds: int,
    shrinkage: float,
    dtype: torch.dtype,
) -> ContextKernel:
    """The maximum-entropy Â that reproduces `measured`, by iterative scaling.

    `counts` has one head, which gives 1 to every visible key.
    """
    mass = measured.pair_by_head(dtype)

    def match_classes(old: ContextKernel) -> ContextKernel:
        sums = text.implied(old, by_offset=False)
        pair = _pair_weights(mass, sums.pair_by_head(dtype), shrinkage, old.pair)
        own = _class_weights(measured.own, ratio(sums.own, old.own), shrinkage, old.own)
        start = _class_weights(measured.start, ratio(sums.start, old.start), shrinkage, old.start)
        return replace(old, pair=pair, own=own.to(dtype), start=start.to(dtype))

    def match_positions(old: ContextKernel) -> ContextKernel:
        sums = text.implied(old, by_offset=True)
        offset = old.offset * ratio(measured.offset, sums.offset)
        start = old.start_by_position * ratio(measured.start_by_position, sums.start_by_position)
        return replace(old, offset=offset.to(dtype), start_by_position=start.to(dtype))

    kernel = ContextKernel(
        mass.new_ones(len(mass), 1, 1),
        ratio(measured.offset, counts.offset).to(dtype),
        ratio(measured.own, counts.own).to(dtype),
        mass.new_ones(measured.start.shape),
        ratio(measured.start_by_position, counts.start_by_position).to(dtype),
    )
    for _ in range(rounds - 1):
        kernel = match_classes(kernel)
        kernel = match_positions(kernel)
    return match_classes(kernel)


def fit_pair_mean(
    measured: AttentionSums, counts: AttentionSums, dtype: torch.dtype
) -> ContextKernel:
    """Â ∝ the mean attention between two classes, whatever their distance."""
    heads, one = measured.heads, measured.pair.new_ones(())
    pairs = counts.pair_by_head(dtype).repeat(heads, 1, 1)
    return ContextKernel(
        _pair_weights(measured.pair_by_head(dtype), pairs, 0.0, pairs.new_ones(heads, 1, 1)),
        (counts.offset > 0).to(dtype).repeat(heads, 1),
        _class_weights(measured.own, counts.own, 0.0, one).to(dtype),
        _class_weights(measured.start, counts.start, 0.0, one).to(dtype),
        (counts.start_by_position > 0).to(dtype).repeat(heads, 1),
    )


def _pair_weights(masses: Tensor, implied: Tensor, shrinkage: float, previous: Tensor) -> Tensor:
    """M / X, [H, C, C], drawn towards a product r[a]·c[b] that matches the margins.

    The exposure X is `implied` over the `previous` weights. The result overwrites `implied`.
    """
    for heads in memory.cache_sized(len(masses), masses[0].nbytes, masses.device):
        mass, before = masses[heads], previous[heads]
        exposure = implied[heads] if before.shape[1] == 1 else ratio(implied[heads], before)
        by_query = ratio(mass.sum(2, keepdim=True), exposure.sum(2, keepdim=True), 1.0)
        by_key = ratio(mass.sum(1, keepdim=True), by_query.mT @ exposure, 1.0)
        implied[heads] = _shrunk(mass, exposure, by_query * by_key, shrinkage, before)
    return implied


def _class_weights(mass: Tensor, exposure: Tensor, shrinkage: float, previous: Tensor) -> Tensor:
    """M / X, [H, C], drawn towards its mean over text. The last class is the start's."""
    mean = ratio(mass[:, :-1].sum(1, keepdim=True), exposure[:, :-1].sum(1, keepdim=True), 1.0)
    return _shrunk(mass, exposure, mean, shrinkage, previous)


def _shrunk(mass: Tensor, exposure: Tensor, prior: Tensor, k: float, previous: Tensor) -> Tensor:
    """p·(M + k) / (X·p + k). With no evidence that is p, but a weight scaled to 0 stays 0."""
    top, bottom = (mass + k).mul_(prior), (exposure * prior).add_(k)
    return top.div_(bottom) if k > 0 else ratio(top, bottom, prior * (previous > 0))
