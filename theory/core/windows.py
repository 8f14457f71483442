"""Windows of token ids, in memory or on disk, and their batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xxhash

# Lazy, so that a corpus can be checked before torch has loaded.
lazy import torch
lazy from torch import Tensor

from attnfield.theory.core.progress import track

PADDING = -1
"""Fills the end of a short window. A causal model's tokens cannot see it, and no sum counts it."""
_MOST_STEPS = 32


class Windows(Protocol):
    """[windows, T] token ids that can be read by rows. A NumPy array will do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class WindowRange:
    """Consecutive rows of other windows, which are left where they are."""

    source: Windows
    first: int
    last: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.source.shape[1]

    def __len__(self) -> int:
        return self.last - self.first

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        return self.source[self.first + start : self.first + stop]


@dataclass(frozen=True)
class JoinedWindows:
    """The rows of `first`, and then those of `second`."""

    first: Windows
    second: Windows

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.first.shape[1]

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        later = slice(*(max(0, row - len(self.first)) for row in (start, stop)))
        return np.concatenate([self.first[start:stop], self.second[later]])


def batches(
    windows: Windows, tokens: int, label: str | None = None, stops: Sequence[int] = ()
) -> Iterator[Tensor]:
    """[B, T] CPU tensors of consecutive windows, no longer than their longest.

    Args:
        windows: Padded or not. Short ones make batches of more rows.
        tokens: The most ids in a batch, pads included, unless one window has more.
        label: Reports the progress under this name.
        stops: Rows that must begin a batch.
    """
    step, first = max(1, tokens // windows.shape[1]), 0
    for mark in track(range(0, len(windows), step), label):
        while first < min(mark + step, len(windows)):
            last = min([len(windows), *(stop for stop in stops if stop > first)])
            ids = _first_batch(WindowRange(windows, first, last), step, tokens)
            first += len(ids)
            yield torch.tensor(ids, dtype=torch.int64).contiguous()


def _first_batch(windows: Windows, step: int, tokens: int) -> np.ndarray:
    ids = windows[:step]
    if (ids[:, -1] != PADDING).any():
        return ids
    # The rows are read at their full width, so their number is bounded too.
    room = min(tokens // (ids != PADDING).sum(1).max(), _MOST_STEPS * step)
    ids = np.concatenate([ids, windows[step : max(step, room)]])
    longest = np.maximum.accumulate((ids != PADDING).sum(1))
    count = max(1, int((longest * np.arange(1, len(ids) + 1) <= tokens).sum()))
    return ids[:count, : longest[count - 1]]


def digest(windows: Windows) -> str:
    """A hash of the ids."""
    running = xxhash.xxh3_128(str(windows.shape).encode())
    for tokens in batches(windows, 1 << 18):
        running.update(tokens.numpy().data)
    return running.hexdigest()
