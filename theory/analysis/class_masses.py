"""A layer's attention as mass between classes, and by lag: what reading a field starts from."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory.core.ratio import ratio
from attnfield.theory.field.mean_field import MeanField


class BlockKernel(NamedTuple):
    """K between n blocks of classes. The start token is in none."""

    mass: Tensor
    """[H, n, n + 2]: a query's mean mass on each block's ordinary keys, itself and the start."""
    counts: Tensor
    """[n], of queries."""


def text_counts(field: MeanField) -> Tensor:
    """[S], in float64, with 0 for the start."""
    counts = field.types.counts.to("cpu", torch.float64, copy=True)
    counts[: int(field.types.has_start)] = 0
    return counts


def block_kernel(
    field: MeanField, layer: int, blocks: Tensor, count: int, heads: slice = slice(None)
) -> BlockKernel:
    """Add a layer's kernel up over blocks of whole classes, which is exact.

    Args:
        field: on any device. The result is on the CPU, in float64.
        layer: a fitted one.
        blocks: [C], each class's block.
        count: n, the number of blocks.
        heads: which.
    """
    types, corpus, counts = field.types, field.layers[layer].corpus, text_counts(field)
    rows = torch.arange(types.seen)
    own, same, start = (
        types.pool(table[:, heads].cpu() * counts[:, None]).T
        for table in (corpus.own[rows], corpus.same(rows), corpus.start[rows])
    )
    by_class = types.pool(counts)
    mass = counts.new_zeros(len(own), count, count + 2)
    between = counts.new_empty(types.class_count, types.class_count)
    for head, number in enumerate(range(field.architecture.heads)[heads]):
        between.copy_(corpus.table_rows(number, slice(None)))
        between *= (by_class - same[head] - start[head])[:, None]
        between.diagonal().add_(same[head] - own[head])
        by_query = counts.new_zeros(count, len(between)).index_add_(0, blocks, between)
        mass[head].index_add_(1, blocks, by_query)
    mass[..., -2:].index_add_(1, blocks, torch.stack([own, start], dim=2))
    totals = counts.new_zeros(count).index_add_(0, blocks, by_class)
    return BlockKernel(ratio(mass, totals[:, None]), totals)


def lag_masses(field: MeanField, layer: int) -> Tensor:
    """[H, 2T - 1]: a query's mean mass on ordinary keys, at index j - i + T - 1."""
    context, first = field.context, int(field.types.has_start)
    lengths = torch.arange(context + 1)
    windows = lengths == context - first if field.chain is None else field.chain.lengths.cpu()
    lags, windows = torch.arange(context - 1, -context, -1).abs(), windows.double()
    longer = (windows.flip(0).cumsum(0).flip(0), (windows * lengths).flip(0).cumsum(0).flip(0))
    pairs = (longer[1][lags] - lags * longer[0][lags]) * (lags > 0)
    return field.layers[layer].by_offset.cpu() * pairs / longer[1][0]
