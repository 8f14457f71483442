"""Which row of a per-type table, and which class, each token has."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from attnfield.theory.core.windows import PADDING, Windows, batches

TRACKED_TYPES = 768


class Labels(NamedTuple):
    """What a batch's positions are filed under."""

    rows: Tensor
    """[B, T]"""
    classes: Tensor
    """[B, T]"""
    has_start: bool
    causal: bool
    real: Tensor
    """[B, T], false at padding. Its rows and classes are valid indices, and mean nothing."""


def count_tokens(windows: Windows, vocabulary: int, has_start: bool) -> Tensor:
    """How often each id occurs as text, [V]. The start of a window is not text."""
    counts = torch.zeros(vocabulary, dtype=torch.int64)
    for tokens in batches(windows, 1 << 18):
        text = tokens[:, int(has_start) :].flatten() - PADDING
        counts += text.bincount(minlength=vocabulary + 1)[1:]
    return counts


@dataclass(frozen=True)
class TypeTable:
    """The S types that a fit saw, most frequent first, and the C classes of all types.

    The start of a window is a type of its own, with the id V, the first row and the last class.
    Per-type tables have R = S + C rows: a type never seen reads its class's mean at row S + c.
    """

    ids: Tensor
    """[S]"""
    counts: Tensor
    """[S]"""
    classes: Tensor
    """[V + 1]"""

    @classmethod
    def build(cls, counts: Tensor, classes: Tensor, starts: int) -> TypeTable:
        """From the counts and classes of text tokens, [V], and the number of start tokens."""
        ids = counts.argsort(descending=True, stable=True)[: int(counts.count_nonzero())]
        if starts:
            ids = torch.cat([torch.tensor([len(counts)]), ids])
        counts = torch.cat([counts, torch.tensor([starts])])
        return cls(ids, counts[ids], torch.cat([classes, classes.max()[None] + 1]))

    @property
    def seen(self) -> int:
        return len(self.ids)

    @cached_property
    def has_start(self) -> bool:
        return int(self.ids[0]) == len(self.classes) - 1

    @cached_property
    def class_count(self) -> int:
        return int(self.classes[-1]) + 1

    @property
    def tracked(self) -> int:
        """F, the number of leading rows whose centroids are kept past the first block's input."""
        frequent = max(TRACKED_TYPES, (self.class_count - 1) * 3 // 4)
        return min(self.seen, frequent + self.has_start)

    @cached_property
    def row_of_id(self) -> Tensor:
        """[V + 1]"""
        rows = self.seen + self.classes
        rows[self.ids] = torch.arange(self.seen, device=rows.device)
        return rows

    @cached_property
    def class_of_row(self) -> Tensor:
        """[R]"""
        own = torch.arange(self.class_count, device=self.ids.device)
        return torch.cat([self.classes[self.ids], own])

    def rows(self, tokens: Tensor) -> Tensor:
        """The row of each position of some windows, [B, T] -> [B, T]."""
        rows = self.row_of_id[tokens]
        if self.has_start:
            rows[:, 0] = 0
        return rows

    def labels(self, tokens: Tensor, causal: bool) -> Labels:
        rows = self.rows(tokens)
        return Labels(rows, self.class_of_row[rows], self.has_start, causal, tokens != PADDING)

    def pool(self, table: Tensor) -> Tensor:
        """Sum over the types of each class, [S, ...] -> [C, ...]."""
        pooled = table.new_zeros(self.class_count, *table.shape[1:])
        return pooled.index_add_(0, self.class_of_row[: self.seen].to(table.device), table)

    def pool_weighted(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Σ weights[t, h] · vectors[t, h] over each class, [S, Hv, d] and [S, H] -> [C, H, d].

        One column of weights serves every head.
        """
        count, value_heads, size = vectors.shape
        heads = max(value_heads, weights.shape[1])
        order, offsets = (index.to(vectors.device) for index in self._by_class)
        head = torch.arange(heads, device=vectors.device)[:, None]
        sums = embedding_bag(
            (order * value_heads + head // (heads // value_heads)).flatten(),
            vectors.reshape(-1, size),
            (offsets + head * count).flatten(),
            mode="sum",
            per_sample_weights=weights[order].T.expand(heads, -1).flatten(),
        )
        return sums.view(heads, -1, size).transpose(0, 1)

    @cached_property
    def _by_class(self) -> tuple[Tensor, Tensor]:
        """The seen rows in order of class, and where each class begins among them."""
        ordered, order = self.class_of_row[: self.seen].sort(stable=True)
        return order, torch.searchsorted(ordered, self.class_of_row[self.seen :])

    def fill_class_means(self, table: Tensor) -> Tensor:
        """Set the last C rows of `table` [R, n] to the mean over each class's tokens.

        A class of which no type was seen gets the mean over all text.
        """
        counts = self.counts.to(table)[:, None]
        sums, sizes = self.pool_weighted(table[: self.seen, None], counts)[:, 0], self.pool(counts)
        overall = sums[:-1].sum(0) / sizes[:-1].sum()
        table[self.seen :] = torch.where(sizes > 0, sums / sizes, overall)
        return table
