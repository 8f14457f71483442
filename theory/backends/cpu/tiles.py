"""A pattern as tiles: no T x T matrix is held whole, and the masked half is never computed."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from attnfield.theory.backends.cpu.expected import fill_expected
from attnfield.theory.backends.cpu.products import RightFactor
from attnfield.theory.backends.cpu.softmax import causal_softmax
from attnfield.theory.core.patterns import Pattern, Span, widened
from attnfield.theory.core.softmax import Softmax
from attnfield.theory.field.context_kernel import Expected

type Tiles = Iterator[tuple[Span, Tensor]]

_ROWS, _WEIGHTS_PER_THREAD = 64, 1 << 18


def group_size(heads: int) -> int:
    """How many heads the scatter adds as one vector: at most 8, and half of up to 16.

    Two threads then each add the half of a tile that they made, which is still in their cache.
    """
    return math.ceil(heads / (2 * math.ceil(heads / 16)))


def tiles(pattern: Pattern) -> Tiles:
    """Contiguous pieces that fit in cache. Each holds whole groups of heads."""
    extent, threads = pattern.extent, torch.get_num_threads()
    heads = group_size(extent.heads) * max(2, threads // 2)
    spans = extent.spans(heads, _ROWS, threads * _WEIGHTS_PER_THREAD)
    if isinstance(pattern, Softmax) and pattern.sinks is None:
        return _softmax_tiles(pattern, spans)
    if isinstance(pattern, Expected):
        return _expected_tiles(pattern, spans)
    return ((span, pattern.weights(span)) for span in spans)


def _softmax_tiles(pattern: Softmax, spans: Iterable[Span]) -> Tiles:
    queries = widened(pattern.queries)
    keys = RightFactor(widened(pattern.keys).mT, len(queries), pattern.scale)
    for span in spans:
        logits = queries.new_empty(span.shape)
        keys.multiply(queries[span.heads, span.windows, span.queries], span, logits)
        logits = pattern.capped(logits)
        causal_softmax(logits.numpy(), span.queries.start, pattern.reach)
        yield span, logits


def _expected_tiles(pattern: Expected, spans: Iterable[Span]) -> Tiles:
    kernel, labels = pattern.kernel, pattern.labels
    absent = kernel.pair.new_empty(len(kernel.pair), 0)
    parts = *vars(kernel).values(), pattern.totals
    tables = [(absent if table is None else table).numpy() for table in parts]
    classes = labels.classes.numpy().astype(np.uint32)
    for span in spans:
        weights = kernel.pair.new_empty(span.shape)
        where = span.queries.start, classes[span.windows], labels.has_start, labels.causal
        fill_expected(weights.numpy(), *where, *(table[span.heads] for table in tables))
        yield span, weights
