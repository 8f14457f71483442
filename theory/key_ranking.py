"""For each query, the keys that matter most to the real or the expected attention."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory.tiles import Tile


class TopKeys(NamedTuple):
    """Each [H, T, k]. A query with fewer than k keys is padded with weights of zero."""

    keys: Tensor
    actual: Tensor
    expected: Tensor


def top_keys(
    actual: Iterable[Tile], expected: Iterable[Tile], heads: int, length: int, count: int
) -> TopKeys:
    """The `count` keys with the largest max(A_ij, Â_ij), in one window."""
    shape = heads, length, count
    found = TopKeys(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape), torch.zeros(shape))
    for (span, real), (_, mean) in zip(actual, expected, strict=True):
        keys = torch.maximum(real, mean).topk(min(count, span.keys)).indices
        for table, part in zip(
            found, (keys, real.gather(3, keys), mean.gather(3, keys)), strict=True
        ):
            table[span.heads, span.queries, : keys.shape[3]] = part[:, 0]
    return found
