"""The pass that runs the model over the corpus and keeps only sums and means."""

from functools import partial

import torch
from torch import Tensor

from attnfield.theory.core.blocks import block_outputs
from attnfield.theory.core.model import Attention, Model
from attnfield.theory.core.placement import moved
from attnfield.theory.core.type_means import TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels, TypeTable
from attnfield.theory.fitting.controls import flat_heads, keys_per_query
from attnfield.theory.fitting.output_spread import OutputSums
from attnfield.theory.fitting.shard import Shard
from attnfield.theory.fitting.stretch_sums import StretchSums


class CorpusSums:
    """Its memory depends on the types seen, the classes and the layers, not on the tokens."""

    def __init__(
        self,
        model: Model,
        types: TypeTable,
        context: int,
        layers: list[int],
        centroids: int,
        groups: Tensor | None = None,
        first_window: int = 0,
    ):
        """The first `centroids` types have their mean taken after every block. `groups` [windows]
        numbers the corpus's windows by document, to measure noise, and `add` is given them in order
        from `first_window` on."""
        shape, device = model.architecture, model.device
        self.model, self.context = model, context
        self.types = moved(types, device)
        means = partial(TypeMeans, precision=model.precision, device=device)
        sums = partial(
            model.backend.accumulator,
            rows=types.seen,
            classes=types.class_count,
            context=context,
            device=device,
        )
        value_size = shape.value_heads * shape.head_dim
        self.windows_added = torch.zeros((), dtype=torch.int64)
        self.counts = torch.zeros(types.seen, dtype=torch.int64, device=device)
        self.inputs = means(types.seen, shape.width)
        self.centroids = [means(centroids, shape.width) for _ in range(max(layers) + 1)]
        rows = len(types.class_of_row)
        self.values = {n: means(rows, value_size, device=model.device_of(n)) for n in layers}
        self.attention = {n: sums(shape.heads, device=model.device_of(n)) for n in layers}
        self.flat = {
            key: sums(2) for key in sorted({shape.sliding_windows[n] or 0 for n in layers})
        }
        self.keys_seen = {key: torch.zeros_like(self.counts) for key in self.flat}
        self.outputs = torch.zeros(
            shape.layers, shape.heads, shape.head_dim, dtype=torch.float64, device=device
        )
        self.spread, self.stretches = None, None
        if groups is not None:
            self.spread = OutputSums(model, layers, context, int(groups.max()) + 1)
            self.stretches = StretchSums(self.types, self.counts, self.attention, context)
            self._groups, self._first_window = groups.to(device), first_window

    @torch.no_grad()
    def add(self, tokens: Tensor) -> None:
        """Add a batch of windows, [B, T], given on the CPU."""
        model, backend = self.model, self.model.backend
        tokens = tokens.to(model.device, non_blocking=True)
        labels = self.types.labels(tokens, model.architecture.causal)
        groups = TypeGroups(labels.rows, self.counts, labels.real)
        if self.spread:
            first = self._first_window + int(self.windows_added)
            self.spread.begin(first, self._groups[first : first + len(tokens)], labels.real)
        for key, into in self.flat.items():
            keys = (keys_per_query(labels, key or None) * labels.real).flatten()
            self.keys_seen[key].index_add_(0, labels.rows.flatten(), keys)
            heads = flat_heads(labels, into.classes, key or None, model.precision)
            backend.accumulate(heads, labels, into)
        residual = model.embed(tokens)
        backend.add_means(self.inputs, residual, groups)
        record, layers = partial(self._record, labels, groups), range(len(self.centroids))
        outputs = block_outputs(model, tokens, record, layers, residual)
        for centroids, output in zip(self.centroids, outputs, strict=True):
            backend.add_means(centroids, output, groups)
        self.windows_added += len(tokens)

    def _record(
        self, labels: Labels, groups: TypeGroups, layer: int, attention: Attention
    ) -> Tensor:
        if layer not in self.attention:
            return attention.output()
        backend, values = self.model.backend, attention.raw_values
        backend.add_means(self.values[layer], values.permute(1, 2, 0, 3), groups)
        into = self.attention[layer]
        outputs = backend.attend_and_accumulate(attention.pattern, values, labels, into)
        if self.spread:
            self.spread.add(layer, outputs)
        is_text = labels.real.to(outputs.dtype)
        is_text[:, : int(labels.has_start)] = 0
        by_position = outputs.permute(1, 2, 0, 3).flatten(0, 1)
        self.outputs[layer] += torch.tensordot(is_text.flatten(), by_position, 1)
        return outputs

    def _means(self) -> list[Tensor]:
        tables = [self.inputs, *self.centroids, *self.values.values()]
        return [part for means in tables for part in (means.table, means.wide)]

    def _sums(self) -> list[Tensor]:
        tables = [*self.attention.values(), *self.flat.values()]
        totals = [self.windows_added, self.counts, self.outputs, *self.keys_seen.values()]
        totals += self.spread.state() if self.spread else []
        totals += self.stretches.state() if self.stretches else []
        return totals + [*sums.state() for sums in tables]

    def state(self) -> list[Tensor]:
        """Every tensor that `add` changes. Copy into them to resume, under any backend."""
        return self._sums() + self._means()

    def merge(self, shard: Shard) -> None:
        """Turn this process's sums into those of all processes together."""
        if shard.count == 1:
            return
        weights = self.counts.double() / self.types.counts
        for table in self._means():
            table[: len(weights)] *= weights[: len(table), None].to(table)
        shard.add_up_all(self.state())
