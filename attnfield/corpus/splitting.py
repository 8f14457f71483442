"""Choose which tokens to hold out, given only the lengths of the documents."""

from typing import NamedTuple

import numpy as np

_DROPPABLE_SHARE = 0.03
_MAX_CUT_DOCUMENTS = 8
_MIN_STRETCH_TOKENS = 256
_MAX_ORDERS = 32
_MAX_DOCUMENTS_TRIED = 2**15


class Plan(NamedTuple):
    """The rest keeps the first `kept[d]` tokens of document d, and `taken[d]` come after them."""

    order: np.ndarray
    kept: np.ndarray
    taken: np.ndarray


def plan_split(lengths: np.ndarray, tokens: int, seed: int, least_rest: int = 0) -> Plan:
    """Take exactly `tokens`, leaving no document on both sides if that drops few enough tokens."""
    rng = np.random.default_rng(seed)
    rest = lengths.sum() - tokens
    droppable = min(_DROPPABLE_SHARE * rest, rest - least_rest)
    # With few documents, one order can miss a fit that another finds.
    for _ in range(max(1, min(_MAX_ORDERS, _MAX_DOCUMENTS_TRIED // max(1, len(lengths))))):
        order = rng.permutation(len(lengths))
        order = order[np.argsort(2 * lengths[order] > tokens, kind="stable")]
        taken = _whole_documents(lengths, order, tokens)
        missing = tokens - int(taken.sum())
        if missing == 0:
            return Plan(order, lengths - taken, taken)

        # Each unused document is longer than what is missing, so any of them can supply it.
        unused = order[taken[order] == 0]
        count = min(max(1, missing // _MIN_STRETCH_TOKENS), _MAX_CUT_DOCUMENTS)
        shortest = unused[np.argsort(lengths[unused], kind="stable")[:count]]
        trimmed = shortest[np.cumsum(lengths[shortest]) - missing <= droppable]
        if len(trimmed):
            taken[trimmed] = _equal_parts(missing, len(trimmed))
            return Plan(order, np.where(taken > 0, 0, lengths), taken)

    cut = unused[:count]
    taken[cut] = _equal_parts(missing, len(cut))
    return Plan(order, lengths - taken, taken)


def _whole_documents(lengths: np.ndarray, order: np.ndarray, room: int) -> np.ndarray:
    taken = np.zeros_like(lengths)
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if length <= room:
            taken[document] = length
            room -= length
    return taken


def _equal_parts(total: int, count: int) -> np.ndarray:
    return (total + np.arange(count)) // count
