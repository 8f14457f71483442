"""What the mean field expects on one batch of windows, from its token ids alone."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from attnfield.theory.blocks import attention_of
from attnfield.theory.mean_field import MeanField
from attnfield.theory.model import Attention, Model
from attnfield.theory.products import mix
from attnfield.theory.tiles import Tile


class Expectation:
    """Â, v̄ and their products on `tokens` [B, T].

    A type that the fit never saw has no mean value. It gets the value that the centroid rollout
    predicts from its embedding, or its class's mean where a layer before was not fitted.
    """

    def __init__(self, model: Model, field: MeanField, tokens: Tensor):
        self.model, self.field, self.tokens = model, field, tokens
        self.labels = field.labels(tokens)
        self.unseen = self.labels.rows >= field.types.seen
        self._places = self.unseen.flatten().nonzero()[:, 0]
        self._ids, self._id_of_place = tokens.flatten()[self._places].unique(return_inverse=True)
        self._predicted: list[Tensor] = []

    def tiles(self, layer: int) -> Iterator[Tile]:
        """Â"""
        return self.field.layers[layer].context.tiles(self.labels)

    def values(self, layer: int) -> Tensor:
        """v̄[τ_j], [Hv, B, T, d]."""
        values = self.field.layers[layer].values.index_select(0, self.labels.rows.flatten())
        if len(self._ids) and layer < self.field.unbroken_depth:
            values[self._places] = self._rolled_values(layer)[self._id_of_place]
        return values.unflatten(0, self.tokens.shape).permute(2, 0, 1, 3)

    def mix(self, layer: int, values: Tensor) -> Tensor:
        """Σ_j Â_ij · values_j, [Hv, B, T, d] -> [H, B, T, d]."""
        return mix(self.tiles(layer), values, self.field.architecture.heads)

    def corpus_outputs(self, layer: int) -> Tensor:
        """(K @ v̄)[τ_i], [H, B, T, d]."""
        values = self.values(layer).permute(1, 2, 0, 3).flatten(0, 1)
        outputs = self._kernel_outputs(layer, self.labels.rows.flatten(), values)
        return outputs.unflatten(0, self.tokens.shape).permute(2, 0, 1, 3)

    def _kernel_outputs(self, layer: int, rows: Tensor, values: Tensor) -> Tensor:
        fitted = self.field.layers[layer]
        pooled = fitted.class_outputs.index_select(0, self.field.types.class_of_row[rows])
        return fitted.corpus.outputs(rows, values, fitted.values[0], pooled)

    @torch.no_grad()
    def _rolled_values(self, layer: int) -> Tensor:
        """The unseen types' values, [U, Hv, d], rolled out as far as `layer` and no further."""
        for block in range(len(self._predicted), layer + 1):
            attend = partial(self._attend_unseen, block)
            if block + 1 < self.field.unbroken_depth:
                self._states = self.model.block(block, self._states, self._ids[:, None], attend)
            else:
                attend(attention_of(self.model, block, self._states, self._ids[:, None]))
        return self._predicted[layer]

    def _attend_unseen(self, layer: int, attention: Attention) -> Tensor:
        values = attention.values[:, :, 0].transpose(0, 1)
        self._predicted.append(values)
        outputs = self._kernel_outputs(layer, self.field.types.row_of_id[self._ids], values)
        return outputs.transpose(0, 1)[:, :, None]

    @cached_property
    def _states(self) -> Tensor:
        """[U, 1, w]: each embedding, moved from position 0 to the mean position."""
        types = self.field.types
        common = slice(int(types.has_start), 9)
        embedded = self.model.embed(torch.cat([self._ids, types.ids[common]])[:, None])
        unseen, known = embedded[: len(self._ids)], embedded[len(self._ids) :, 0]
        weights = types.counts[common] / types.counts[common].sum()
        return unseen + weights.to(self.field.inputs) @ (self.field.inputs[common] - known)
