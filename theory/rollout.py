"""Open-loop predictions of each type's mean representation, and the measurement they face.

A prediction reads the field's kernels and the first block's input, and no other activation.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from attnfield.theory.attention_sums import Labels
from attnfield.theory.controls import permutations
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.mean_field import MeanField
from attnfield.theory.model import Attention, Model
from attnfield.theory.tiles import mix
from attnfield.theory.type_means import Groups, TypeMeans
from attnfield.theory.windows import Windows, batch_tokens, batches

Kernel = Literal["centroid", "uniform", "cooccurrence", "permuted"]


def rollout_depth(field: MeanField) -> int:
    if field.unbroken_depth == 0:
        raise AttnfieldError("a rollout starts at layer 0, which this field left out (--layers)")
    return field.unbroken_depth


def type_tokens(field: MeanField) -> Tensor:
    """The seen types as windows of one token, [S, 1]."""
    tokens = field.types.ids.clone()
    if field.architecture.start_token is not None:
        tokens[0] = field.architecture.start_token
    return tokens[:, None]


def on_types(apply: Callable[[Tensor], Tensor], heads: int, attention: Attention) -> Tensor:
    """An `Attend` for windows of one token, from a map of values [S, Hv, d] -> [S, H or Hv, d]."""
    outputs = apply(attention.values[:, :, 0].transpose(0, 1))
    if outputs.shape[1] < heads:
        outputs = outputs.repeat_interleave(heads // outputs.shape[1], dim=1)
    return outputs.transpose(0, 1)[:, :, None]


@torch.no_grad()
def centroid_rollout(
    model: Model, field: MeanField, kernel: Kernel = "centroid", seed: int = 0
) -> Tensor:
    """Run the blocks on the matrix of types with each head's output replaced by K @ v.

    Returns [blocks, F, w]. Any other `kernel` than "centroid" is a control in K's place.
    """
    types, shape = field.types, field.architecture
    rows, columns = (p.to(model.device) for p in permutations(types.seen, types.has_start, seed))

    def apply(layer: int, values: Tensor) -> Tensor:
        if kernel == "centroid":
            return field.layers[layer].corpus.apply(values, types)
        if kernel == "permuted":
            return field.layers[layer].corpus.apply(values[columns], types)[rows]
        control = getattr(field.controls[shape.sliding_windows[layer] or 0], kernel)
        return control.apply(values, types)

    states, tokens, tracked = field.inputs[:, None], type_tokens(field), []
    for layer in range(rollout_depth(field)):
        attend = partial(on_types, partial(apply, layer), shape.heads)
        states = model.block(layer, states, tokens, attend)
        tracked.append(states[: types.tracked, 0].to(model.precision, copy=True))
    return torch.stack(tracked)


def ensemble_rollout(model: Model, field: MeanField, windows: Windows) -> Tensor:
    """Run the blocks on windows of token ids with A replaced by Â: means [blocks, F, w]."""

    def attend(layer: int, labels: Labels, attention: Attention) -> Tensor:
        tiles = field.layers[layer].context.tiles(labels)
        return mix(tiles, attention.values, field.architecture.heads)

    return _centroids(model, field, windows, attend, field.types.tracked, "Ensemble rollout")


def measure_centroids(
    model: Model, field: MeanField, windows: Windows, rows: int | None = None
) -> Tensor:
    """The real model's centroids on `windows`, [blocks, rows, w]. By default rows = F."""

    def attend(layer: int, labels: Labels, attention: Attention) -> Tensor:
        return attention.output()

    rows = rows or field.types.tracked
    return _centroids(model, field, windows, attend, rows, "Measuring centroids")


@torch.no_grad()
def _centroids(
    model: Model,
    field: MeanField,
    windows: Windows,
    attend: Callable[[int, Labels, Attention], Tensor],
    rows: int,
    label: str,
) -> Tensor:
    types, width, device = field.types, field.architecture.width, model.device
    tables = [TypeMeans(rows, width, model.precision, device) for _ in range(rollout_depth(field))]
    counts = torch.zeros(len(types.class_of_row), dtype=torch.int64)
    for batch in batches(windows, batch_tokens(device), label):
        tokens = batch.to(device)
        labels = field.labels(tokens)
        groups = Groups(labels.rows.cpu(), counts, device)
        residual = model.embed(tokens)
        for layer, means in enumerate(tables):
            residual = model.block(layer, residual, tokens, partial(attend, layer, labels))
            means.add(residual, groups)
    return torch.stack([means.result() for means in tables])
