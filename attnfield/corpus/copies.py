"""Which documents are copies of each other, so that a split can keep them on one side."""

from collections.abc import Iterator

import numpy as np
import xxhash
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from attnfield.corpus.storage import Tokens

SHINGLE_TOKENS = 8
COPIED_SHARE = 0.7
"""Two documents are copies if they share this much of the shorter one's shingles."""
_BOILERPLATE = 8
"""A shingle is ignored if so many times more documents hold it than hold its document's rarest."""
_SAMPLED_SHINGLES = 1 << 19
_BATCH_TOKENS = 1 << 18
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def copy_labels(tokens: Tokens, lengths: np.ndarray) -> np.ndarray:
    """For each document, the least number among it and its copies, [documents].

    A copy may be cut short or lightly edited. Boilerplate, such as a system prompt, makes no
    copies. Memory is bounded: of a large corpus, only a sample of the shingles is compared.

    Args:
        tokens: the documents' ids, end to end.
        lengths: [documents], all positive.
    """
    count = len(lengths)
    if count < 2:
        return np.arange(count)
    hashes, owners = map(np.concatenate, zip(*_sampled_shingles(tokens, lengths), strict=True))
    order = hashes.argsort(kind="stable")
    hashes, owners = hashes[order], owners[order]
    distinct = _changes(hashes) | _changes(owners)
    hashes, owners = hashes[distinct], owners[distinct]
    shingle = _changes(hashes).cumsum()
    holders, rarest = np.bincount(shingle)[shingle], np.full(count, count)
    np.minimum.at(rarest, owners, holders)
    telling = holders <= _BOILERPLATE * rarest[owners]
    hashes, owners = hashes[telling], owners[telling]
    # Each holder of a shingle is compared with the few that come before it.
    shares = (
        (owners[:-back] * count + owners[back:])[hashes[:-back] == hashes[back:]]
        for back in range(1, _BOILERPLATE)
    )
    pairs, shared = np.unique(np.concatenate(list(shares)), return_counts=True)
    pairs, sizes = np.stack(np.divmod(pairs, count)), np.bincount(owners, minlength=count)
    return _components(count, pairs[:, shared >= COPIED_SHARE * sizes[pairs].min(0)])


def row_labels(windows: np.ndarray) -> np.ndarray:
    """For each row of `windows` [rows, T], the number of the first row that equals it, [rows]."""
    hashes = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in windows]
    return _first_equal(np.array(hashes, np.uint64))


def _sampled_shingles(
    tokens: Tokens, lengths: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The hashes of runs of tokens, and their documents. Last comes one of each whole document."""
    ends, whole = np.cumsum(lengths), np.zeros(len(lengths), np.uint64)
    total = int(ends[-1])
    most = np.uint64((2**64 - 1) // -(-total // _SAMPLED_SHINGLES))
    for start in range(0, total, _BATCH_TOKENS):
        first, stop = max(0, start - SHINGLE_TOKENS + 1), min(total, start + _BATCH_TOKENS)
        ids, places = tokens.read(first, stop).astype(np.uint64) + 1, np.arange(first, stop)
        owners = np.searchsorted(ends, places, side="right")
        depth, hashes = places - (ends - lengths)[owners], np.zeros_like(ids)
        for back in range(SHINGLE_TOKENS):
            hashes = (hashes + np.roll(ids, back) * (depth >= back)) * _FACTOR
            hashes ^= hashes >> np.uint64(29)
        new = slice(start - first, None)
        hashes, owners, depth = hashes[new], owners[new], depth[new]
        np.add.at(whole, owners, hashes)
        # A document's first token may be joined with the blank line before it.
        chosen = (depth >= SHINGLE_TOKENS) & (hashes <= most)
        yield hashes[chosen], owners[chosen]
    # No copy equals the first document, which has no blank line, or one that a budget cut short.
    inexact = (lengths > 2 * SHINGLE_TOKENS) & ((ends == ends[0]) | (ends == total))
    yield whole[~inexact], np.flatnonzero(~inexact)


def _changes(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before."""
    changes = np.ones(len(values), dtype=bool)
    changes[1:] = values[1:] != values[:-1]
    return changes


def _components(count: int, links: np.ndarray) -> np.ndarray:
    """The least node that each can reach through `links` [2, n]."""
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(count, count))
    return _first_equal(connected_components(graph, directed=False)[1])


def _first_equal(values: np.ndarray) -> np.ndarray:
    _, first, same = np.unique(values, return_index=True, return_inverse=True)
    return first[same]
