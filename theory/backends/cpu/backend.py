"""Each tile is made, added and multiplied by the values while it is still in cache."""

import torch
from torch import Tensor

from attnfield.theory.backends.accumulator import Accumulator
from attnfield.theory.backends.cpu.means import add_means
from attnfield.theory.backends.cpu.products import RightFactor
from attnfield.theory.backends.cpu.scatter import add_tile, copy_chains
from attnfield.theory.backends.cpu.threads import torch_threads
from attnfield.theory.backends.cpu.tiles import Tiles, group_size, tiles
from attnfield.theory.backends.reference import ReferenceBackend, needs_gradient, new_outputs
from attnfield.theory.core.patterns import Pattern, Span, widened
from attnfield.theory.core.type_means import TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels


class CpuBackend(ReferenceBackend):
    """Numba has no gradients, so work that needs them is left to the reference."""

    name = "cpu"

    def attend(self, pattern: Pattern, values: Tensor) -> Tensor:
        if needs_gradient(pattern, values):
            return super().attend(pattern, values)
        with torch_threads():
            return _mix(tiles(pattern), values, pattern.extent.heads)

    def attend_and_accumulate(
        self, pattern: Pattern, values: Tensor, labels: Labels, into: Accumulator
    ) -> Tensor:
        with torch_threads():
            return _mix(_adding(pattern, labels, into, by_key=True), values, into.heads)

    def accumulate(
        self, pattern: Pattern, labels: Labels, into: Accumulator, by_key: bool = True
    ) -> None:
        with torch_threads():
            for _ in _adding(pattern, labels, into, by_key):
                pass

    def add_means(self, means: TypeMeans, vectors: Tensor, groups: TypeGroups) -> None:
        with torch_threads():
            add_means(means, vectors, groups)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if needs_gradient(left, right):
            return super().matmul(left, right)
        (heads, depth, columns), rows = right.shape, left.shape[1]
        out = right.new_empty(rows, heads, columns).transpose(0, 1)
        span = Span(slice(0, heads), slice(0, 1), slice(0, rows), depth)
        with torch_threads():
            factor = RightFactor(right[:, None], heads)
            factor.multiply(left.expand(heads, -1, -1)[:, None], span, out[:, None])
        return out

    def _group_size(self, heads: int) -> int:
        return group_size(heads)


def _mix(weights: Tiles, values: Tensor, heads: int) -> Tensor:
    values = widened(values)
    factor, outputs = RightFactor(values, heads), new_outputs(values, heads)
    for span, tile in weights:
        factor.multiply(tile, span, outputs[span.heads, span.windows, span.queries])
    return outputs


def _adding(pattern: Pattern, labels: Labels, into: Accumulator, by_key: bool) -> Tiles:
    tables = [t.numpy() for t in (into.pair.view(into.heads, into.classes, -1), *into.margins)]
    rows, classes = labels.rows.numpy(), labels.classes.long().contiguous().numpy()
    chains = copy_chains(rows, into.own.shape[1])
    options = labels.has_start, labels.causal, by_key, into.group, torch.get_num_threads()
    padding = None if labels.real.numpy().all() else ~labels.real[..., None]
    for span, tile in tiles(pattern):
        if padding is not None:
            tile.masked_fill_(padding[span.windows, span.queries], 0)
        where = span.queries.start, rows[span.windows], classes[span.windows], chains[span.windows]
        add_tile(tile.numpy(), *where, *options, *(table[span.heads] for table in tables))
        yield span, tile
