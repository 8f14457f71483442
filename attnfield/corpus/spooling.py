"""Tokenise a corpus to disk, sharing a token budget between its sources."""

import sys
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, NoReturn

import numpy as np

from attnfield.corpus.chunks import LEAD_CHARS, MIN_CHUNK_CHARS
from attnfield.corpus.conversations import Conversation
from attnfield.corpus.corpus import Corpus, Source
from attnfield.corpus.documents import Row
from attnfield.corpus.rows import Rows
from attnfield.corpus.seams import Chunk, Encode, encode_chunks, text_chunks
from attnfield.corpus.storage import TOKEN_DTYPE, Stretches, TokenFile
from attnfield.corpus.views import Spool, text_per_window
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError

type EncodeRows = Callable[[list[Row]], list[list[int]]]
"""Gives the ids that follow the start token."""

_UNLIMITED = sys.maxsize
_BATCH_CHARS = 2**18
_BATCH_CHUNKS = 2**10
# Fewer than most text has, so that a batch seldom overshoots the budget.
_CHARS_PER_TOKEN = 2
# A text shorter than this share of the tokens so far is indexed together with the next,
# so the index grows only with the logarithm of the corpus's size.
_INDEX_RESOLUTION = 2**-16
_HELD_TOKENS = 4 * LEAD_CHARS
"""What a lead can have, at a token for each byte."""


def spool(
    corpus: Corpus, encode: Encode, *, context: int, max_tokens: int | None = None, seed: int = 0
) -> Spool:
    """Tokenise a corpus of text to disk.

    Args:
        corpus: Texts alone. Conversations and ids need a model, so give them to `fit`.
        encode: A batch tokenizer that adds no special tokens.
        context: The length of the windows that will be cut.
        max_tokens: Shared equally between the sources, each read from its beginning. If that would
            leave each less than a window, a sample of them is drawn.
        seed: Draws that sample.
    """

    def refuse(rows: list[Row]) -> NoReturn:
        kind = "a conversation" if isinstance(rows[0], Conversation) else "token ids"
        raise AttnfieldError(f"{rows[0].place}: expected text, found {kind}")

    return spool_documents(corpus, encode, refuse, context, None, max_tokens, seed)[0]


def spool_documents(
    corpus: Corpus,
    encode: Encode,
    encode_rows: EncodeRows,
    context: int,
    start_token: int | None,
    max_tokens: int | None,
    seed: int,
) -> tuple[Spool, Rows]:
    """As `spool`, for any corpus: its texts, and its documents that begin a window each."""
    window = text_per_window(context)
    writer = _Writer(TokenFile(), encode, encode_rows)
    readers = [_Reader(source, writer) for source in corpus.sources]
    if max_tokens is None:
        quotas = [reader.read_to(_UNLIMITED) for reader in readers]
    else:
        max_tokens = limits.counted("--max-tokens", max_tokens, limits.TOKENS)
        readers = _sample(readers, max_tokens, window, seed)
        quotas = _fill(readers, max_tokens)
    if writer.file.tokens == 0:
        raise AttnfieldError(f"the corpus holds no text ({corpus.name})")
    joined, starts, lengths, is_row = _assemble(writer.file, readers, quotas)
    rows = is_row & (lengths > 0)
    return (
        Spool(joined, starts[~is_row], lengths[~is_row]),
        Rows(joined, starts[rows], lengths[rows], context, start_token),
    )


@dataclass
class _Writer:
    """What the readers of a corpus share."""

    file: TokenFile
    encode: Encode
    encode_rows: EncodeRows


class _Reader:
    """Tokenises one source on demand, and remembers where its tokens went."""

    def __init__(self, source: Source, writer: _Writer) -> None:
        self._source = source
        self._writer = writer
        self._pieces: Iterator[Chunk | Row] | None = None
        self._pieces_read = 0
        self._held: list[int] = []
        """The last ids of a document that may go on, and so change them."""
        self.tokens = 0
        self.exhausted = False
        self.document_starts = array("q")
        self.is_row = array("b")
        self.runs: list[tuple[int, int]] = []

    def read_to(self, target: int) -> int:
        """Read until `target` tokens are on disk or the source ends. Returns how many are."""
        file = self._writer.file
        start = file.tokens
        while self.tokens < target and not self.exhausted:
            self._write(self._next_batch(_CHARS_PER_TOKEN * (target - self.tokens)))
        if file.tokens > start:
            self.runs.append((start, file.tokens - start))
        if self._source.reopenable:
            # Thousands of files cannot all stay open until their final share is known.
            self._pieces = None
        return self.tokens

    def _next_batch(self, chars: int) -> list[Chunk | Row]:
        if self._pieces is None:
            self._pieces = islice(_source_pieces(self._source), self._pieces_read, None)
        batch = []
        chars = min(chars, _BATCH_CHARS)
        for piece in self._pieces:
            batch.append(piece)
            chars -= _chars(piece)
            if chars <= 0 or len(batch) == _BATCH_CHUNKS:
                break
        else:
            self.exhausted = True
        self._pieces_read += len(batch)
        return batch

    def _write(self, batch: list[Chunk | Row]) -> None:
        file = self._writer.file
        if batch and isinstance(batch[0], Chunk) and file.tokens == 0 and batch[0].opens:
            batch[0] = batch[0].at_start()
        encoded = [self._held]
        for is_text, group in groupby(batch, lambda piece: isinstance(piece, Chunk)):
            pieces: list[Any] = list(group)
            if is_text:
                encoded += encode_chunks(self._writer.encode, pieces, encoded[-1])
            else:
                encoded += self._writer.encode_rows(pieces)
        at, gap = self.tokens + len(self._held), file.tokens * _INDEX_RESOLUTION
        for piece, ids in zip(batch, encoded[1:], strict=True):
            self._index(piece, at, gap)
            at += len(ids)
        self._held = []
        if not self.exhausted and isinstance(batch[-1], Chunk) and _may_go_on(batch[-1]):
            encoded[-1], self._held = encoded[-1][:-_HELD_TOKENS], encoded[-1][-_HELD_TOKENS:]
        written = np.fromiter(chain.from_iterable(encoded), TOKEN_DTYPE)
        file.append(written)
        self.tokens += len(written)

    def _index(self, piece: Chunk | Row, at: int, gap: float) -> None:
        starts = self.document_starts
        if isinstance(piece, Chunk):
            joins_last = starts and not self.is_row[-1] and at - starts[-1] <= gap
            if not piece.opens or joins_last:
                return
        starts.append(at)
        self.is_row.append(not isinstance(piece, Chunk))


def _source_pieces(source: Source) -> Iterator[Chunk | Row]:
    for document in source.documents():
        if isinstance(document, Row):
            yield document
        else:
            yield from text_chunks(document)


def _chars(piece: Chunk | Row) -> int:
    if isinstance(piece, Chunk):
        return len(piece.text)
    if isinstance(piece, Conversation):
        return sum(len(turn["content"]) for turn in piece.turns)
    return _CHARS_PER_TOKEN * len(piece.ids)


def _may_go_on(chunk: Chunk) -> bool:
    return len(chunk.text) >= MIN_CHUNK_CHARS


def _sample(readers: list[_Reader], budget: int, window: int, seed: int) -> list[_Reader]:
    """As many sources as it takes to fill the budget with at most a window from each."""
    if len(readers) * window <= budget:
        return readers
    sample = []
    for index in np.random.default_rng(seed).permutation(len(readers)):
        sample.append(readers[index])
        budget -= min(readers[index].read_to(min(window, budget)), window)
        if budget <= 0:
            break
    return sample


def _fill(readers: list[_Reader], budget: int) -> list[int]:
    """Read equal shares, passing what short sources leave to the others. Returns the shares."""
    while True:
        sizes = [reader.tokens if reader.exhausted else _UNLIMITED for reader in readers]
        quotas, left = [0] * len(readers), budget
        for rank, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
            # Rounded up, so that no source is opened before those ahead of it have a share.
            quotas[index] = min(sizes[index], -(-left // (len(sizes) - rank)))
            left -= quotas[index]
        read = [reader.read_to(quota) for reader, quota in zip(readers, quotas, strict=True)]
        if all(tokens >= quota for tokens, quota in zip(read, quotas, strict=True)):
            return quotas


def _assemble(
    file: TokenFile, readers: list[_Reader], quotas: list[int]
) -> tuple[Stretches, np.ndarray, np.ndarray, np.ndarray]:
    """The runs end to end, and within the quotas each document's start, length and kind."""
    runs = np.array([*reader.runs for reader in readers])
    starts, lengths, offset = [], [], 0
    for reader, quota in zip(readers, quotas, strict=True):
        edges = np.minimum(np.append(reader.document_starts, quota), quota)
        starts.append(offset + edges[:-1])
        lengths.append(np.diff(edges))
        offset += reader.tokens
    is_row = np.concatenate([np.asarray(reader.is_row, bool) for reader in readers])
    joined = Stretches(file, runs[:, 0], runs[:, 1])
    return joined, np.concatenate(starts), np.concatenate(lengths), is_row
