"""Documents that each begin a window of their own, which is padded if they end before it does."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from attnfield.corpus.copies import copy_labels
from attnfield.corpus.splitting import plan_split
from attnfield.corpus.storage import Stretches, Tokens
from attnfield.theory.core.windows import PADDING

_SORTED_TOGETHER = 1024
_EQUAL_PARTS = 8


def by_length(lengths: np.ndarray) -> np.ndarray:
    """An order in which windows of like length are neighbours, so that batches hold few pads.

    Only blocks are sorted, so that each eighth has its share of the long ones. Processes divide
    the windows in this order, and so does the estimate of a kernel's noise.
    """
    count = max(1, len(lengths))
    blocks = _EQUAL_PARTS * -(-count // (_EQUAL_PARTS * _SORTED_TOGETHER))
    return np.lexsort((-lengths, np.arange(len(lengths)) * blocks // count))


@dataclass(frozen=True)
class Rows:
    """A read-only [n, context] array on disk. Document i is `lengths[i]` ids from `starts[i]`."""

    base: Tokens
    starts: np.ndarray
    lengths: np.ndarray
    context: int
    start_token: int | None
    known_labels: np.ndarray | None = None

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.context

    def __len__(self) -> int:
        return len(self._windows[0])

    def __getitem__(self, rows: slice) -> np.ndarray:
        starts, lengths, _ = (column[rows] for column in self._windows)
        windows = np.full((len(starts), self.context), PADDING, dtype=np.int64)
        first = self.context - self._width
        windows[:, :first] = self.start_token or 0
        for window, start, length in zip(windows, starts.tolist(), lengths.tolist(), strict=True):
            window[first : first + length] = self.base.read(start, start + length)
        return windows

    def documents(self) -> np.ndarray:
        """Each window's document, [n]. Copies share a label."""
        return self._labels[self._windows[2]]

    def split(self, windows: int, seed: int, least_rest: int) -> tuple[Rows, Rows]:
        """(the rest, exactly `windows` windows of other documents)"""
        labels = self._labels
        _, kept, taken = plan_split(self._counts, windows, seed, least_rest, labels)
        # A document of one window cannot be cut, so where its copies were parted, the rest's go.
        apart = np.where(np.isin(labels, labels[(taken > 0) & (kept == 0)]), 0, kept)
        enough = apart.sum() >= max(least_rest, kept.sum() / 2)
        return self._part(0, apart if enough else kept), self._part(kept, taken)

    def _part(self, first: np.ndarray | int, counts: np.ndarray) -> Rows:
        """Of each document, `counts` windows from the `first`."""
        skipped, used = first * self._width, counts > 0
        lengths = np.minimum(self.lengths - skipped, counts * self._width)
        starts, labels = self.starts + skipped, self._labels
        return replace(self, starts=starts[used], lengths=lengths[used], known_labels=labels[used])

    @property
    def _width(self) -> int:
        return self.context - (self.start_token is not None)

    @property
    def _counts(self) -> np.ndarray:
        return -(-self.lengths // self._width)

    @cached_property
    def _labels(self) -> np.ndarray:
        if self.known_labels is not None:
            return self.known_labels
        return copy_labels(Stretches(self.base, self.starts, self.lengths), self.lengths)

    @cached_property
    def _windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each window's start, length and document."""
        counts = self._counts
        document = np.arange(len(counts)).repeat(counts)
        skipped = (np.arange(len(document)) - (counts.cumsum() - counts)[document]) * self._width
        lengths = np.minimum(self.lengths[document] - skipped, self._width)
        order = by_length(lengths)
        return (self.starts[document] + skipped)[order], lengths[order], document[order]
