"""Spooled token ids seen as documents, and as windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnfield.corpus.copies import copy_labels
from attnfield.corpus.splitting import plan_split
from attnfield.corpus.storage import Stretches, Tokens
from attnfield.theory.core.errors import AttnfieldError

_SECTION_TOKENS, _MOST_SECTIONS = 64, 1 << 14


def text_per_window(context: int) -> int:
    if context < 2:
        raise AttnfieldError(f"--context must be at least 2, not {context}")
    return context - 1


class SpooledWindows:
    """A read-only [n, context] array on disk. Each row is the start token and then text."""

    def __init__(self, text: Stretches, context: int, start_token: int) -> None:
        self._text = text
        self._start_token = start_token
        self.shape = (text.tokens // text_per_window(context), context)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> np.ndarray:
        """The chosen rows, as int64."""
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1][0]
        width = self.shape[1] - 1
        windows = np.full((len(chosen), 1 + width), self._start_token, dtype=np.int64)
        if chosen and chosen.step == 1:
            ids = self._text.read(chosen.start * width, chosen.stop * width)
            windows[:, 1:] = ids.reshape(-1, width)
        else:
            for window, row in zip(windows, chosen, strict=True):
                window[1:] = self._text.read(row * width, (row + 1) * width)
        return windows

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)


class Spool:
    """Tokenised documents on disk: document i is `lengths[i]` tokens of `base` from `starts[i]`."""

    def __init__(
        self,
        base: Tokens,
        starts: np.ndarray,
        lengths: np.ndarray,
        labels: np.ndarray | None = None,
    ) -> None:
        self._base = base
        self._starts = starts[lengths > 0]
        self._lengths = lengths[lengths > 0]
        self._known_labels = None if labels is None else labels[lengths > 0]
        self.tokens = int(lengths.sum())

    @property
    def _labels(self) -> np.ndarray:
        """[documents], equal for copies."""
        if self._known_labels is None:
            self._known_labels = copy_labels(self._joined(), self._lengths)
        return self._known_labels

    def _joined(self) -> Stretches:
        return Stretches(self._base, self._starts, self._lengths)

    def split(self, tokens: int, *, seed: int, least_rest: int = 0) -> tuple[Spool, Spool]:
        """(rest, taken), where `taken` has exactly `tokens` tokens from other documents.

        Copies of a document go with it. Up to 3% of the rest is dropped to keep documents on one
        side. Where that is not enough, `taken` gets the ends of documents whose beginnings stay,
        and the rest loses the passages that repeat those ends.

        Args:
            tokens: how many to take.
            seed: chooses the documents.
            least_rest: the fewest tokens to leave.
        """
        if not 0 <= tokens <= self.tokens:
            raise AttnfieldError(
                f"cannot hold out {tokens:,} tokens from a corpus of {self.tokens:,}; add text"
            )
        labels = self._labels
        order, kept, taken = plan_split(self._lengths, tokens, seed, least_rest, labels)
        # The corpus's first document has no blank line in front, so it cannot follow another.
        order = order[np.argsort(self._starts[order] > 0, kind="stable")]
        rest = Spool(self._base, self._starts, kept, labels)
        held = Spool(self._base, (self._starts + kept)[order], taken[order], labels[order])
        if ((kept > 0) & (taken > 0)).any():
            apart = rest._without_copies_of(held)
            rest = apart if apart.tokens >= max(least_rest, rest.tokens / 2) else rest
        return rest, held

    def _without_copies_of(self, other: Spool) -> Spool:
        """Less the sections that `other` holds too: a long file may repeat what it was made of."""
        size = max(_SECTION_TOKENS, self.tokens // _MOST_SECTIONS)
        counts = -(-self._lengths // size)
        document = np.arange(len(counts)).repeat(counts)
        offsets = (np.arange(len(document)) - (counts.cumsum() - counts)[document]) * size
        starts = self._starts[document] + offsets
        lengths = np.minimum(size, self._lengths[document] - offsets)
        both = np.append(other._starts, starts), np.append(other._lengths, lengths)
        found = copy_labels(Stretches(self._base, *both), np.append(other.tokens, lengths))
        stays = found[1:] > 0
        # Sections that touch become one document again.
        opens = stays & ((offsets == 0) | ~np.roll(stays, 1))
        joined = np.bincount(opens.cumsum()[stays] - 1, lengths[stays]).astype(np.int64)
        return Spool(self._base, starts[opens], joined, self._labels[document[opens]])

    def cut_like(self, whole: Spool, context: int) -> Spool:
        """The rest of a split of `whole`, ordered so that its windows are those of `whole`.

        What is left of the windows that lost text comes last. Otherwise each document taken would
        move every later token to another position, and so change every sum of a fit with the seed.

        Args:
            whole: the spool that was split.
            context: the length of a window.
        """
        width, by_start = text_per_window(context), whole._starts.argsort()
        source = by_start[np.searchsorted(whole._starts, self._starts, "right", by_start) - 1]
        begins = (np.cumsum(whole._lengths) - whole._lengths - whole._starts)[source] + self._starts
        ends = begins + self._lengths
        # The whole windows inside each unbroken run of documents.
        opens = np.append(True, begins[1:] != ends[:-1])
        run = opens.cumsum() - 1
        low = np.clip((-(-begins[opens] // width) * width)[run], begins, ends)
        high = np.clip((ends[np.roll(opens, -1)] // width * width)[run], low, ends)
        firsts = np.append(low, np.stack([begins, high], axis=1))
        lasts = np.append(high, np.stack([low, ends], axis=1))
        document = np.append(np.arange(len(run)), np.arange(len(run)).repeat(2))
        starts = firsts + (self._starts - begins)[document]
        return Spool(self._base, starts, lasts - firsts, self._labels[document])

    def documents(self, context: int) -> np.ndarray:
        """The document that holds each window's middle token, [windows]. Copies share a label."""
        width = text_per_window(context)
        middles = np.arange(self.tokens // width) * width + width // 2
        return self._labels[np.searchsorted(np.cumsum(self._lengths), middles, side="right")]

    def windows(self, context: int, start_token: int) -> SpooledWindows:
        """The joined documents cut into windows. A last partial window is dropped."""
        if self.tokens < (needed := text_per_window(context)):
            raise AttnfieldError(
                f"the text has {self.tokens:,} tokens but one window needs {needed:,}; "
                "add text or lower --context"
            )
        return SpooledWindows(self._joined(), context, start_token)
