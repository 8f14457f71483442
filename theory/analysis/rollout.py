"""Open-loop predictions of each type's mean representation, and the measurement they face.

A prediction reads the field's kernels and the first block's input, and no other activation.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from attnfield.theory.core.blocks import attention_of, block_outputs
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention, Model, batch_tokens
from attnfield.theory.core.type_means import TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels
from attnfield.theory.core.windows import Windows, batches
from attnfield.theory.field.context_kernel import Expected
from attnfield.theory.field.mean_field import MeanField

type Kernel = Literal["centroid", "uniform", "cooccurrence", "permuted"]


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


def type_values(attention: Attention) -> Tensor:
    """The values of windows of one token, [S, Hv, d]."""
    return attention.values[:, :, 0].transpose(0, 1)


def as_head_outputs(outputs: Tensor, heads: int) -> Tensor:
    """For windows of one token, [S, H or Hv, d] -> [H, S, 1, d]."""
    if outputs.shape[1] < heads:
        outputs = outputs.repeat_interleave(heads // outputs.shape[1], dim=1)
    return outputs.transpose(0, 1)[:, :, None]


def block_on_tracked(
    model: Model, field: MeanField, layer: int, states: Tensor, outputs: Tensor
) -> Tensor:
    """One block on the tracked types alone, [F, w], from `states` [F or more, 1, w] and the
    heads' `outputs` [F or more, H or Hv, d]."""
    rows = slice(field.types.tracked)
    given = as_head_outputs(outputs[rows], field.architecture.heads)
    after = model.block(layer, states[rows], type_tokens(field)[rows], lambda _: given)
    return after[:, 0].to(model.precision)


def _permutations(types: int, has_start: bool, seed: int) -> tuple[Tensor, Tensor]:
    """Orders for the rows and the columns of K. The start type keeps its place in both."""
    generator = torch.Generator().manual_seed(seed)
    fixed = int(has_start)
    rows, columns = (
        torch.cat([torch.arange(fixed), fixed + torch.randperm(types - fixed, generator=generator)])
        for _ in range(2)
    )
    return rows, columns


@torch.no_grad()
def centroid_rollout(
    model: Model, field: MeanField, kernel: Kernel = "centroid", seed: int = 0
) -> Tensor:
    """Run the blocks on the matrix of types with each head's output replaced by K @ v.

    Returns [blocks, F, w]. Any other `kernel` than "centroid" is a control in K's place.
    """
    model, types, shape = model.values_only(), field.types, field.architecture
    rows, columns = (p.to(model.device) for p in _permutations(types.seen, types.has_start, seed))

    def apply(layer: int, values: Tensor) -> Tensor:
        if kernel == "centroid":
            return field.layers[layer].corpus.apply(values, types, model.backend)
        if kernel == "permuted":
            return field.layers[layer].corpus.apply(values[columns], types, model.backend)[rows]
        control = getattr(field.controls[shape.sliding_windows[layer] or 0], kernel)
        return control.apply(values, types, model.backend)

    def attend(layer: int, attention: Attention) -> Tensor:
        return as_head_outputs(apply(layer, type_values(attention)), shape.heads)

    states, tokens, last = field.inputs[:, None], type_tokens(field), rollout_depth(field) - 1
    tracked = []
    for output in block_outputs(model, tokens, attend, range(last), states):
        states = output
        tracked.append(states[: types.tracked, 0].to(model.precision, copy=True))
    # The other types matter in the last block only for their values.
    outputs = apply(last, type_values(attention_of(model, last, states, tokens)))
    return torch.stack([*tracked, block_on_tracked(model, field, last, states, outputs)])


def ensemble_rollout(model: Model, field: MeanField, windows: Windows) -> Tensor:
    """Run the blocks on windows of token ids with A replaced by Â: means [blocks, F, w]."""

    def attend(labels: Labels, layer: int, attention: Attention) -> Tensor:
        expected = Expected(field.layers[layer].context, labels)
        return model.backend.attend(expected, attention.raw_values)

    return _centroids(model.values_only(), field, windows, attend, "Ensemble rollout")


def measure_centroids(model: Model, field: MeanField, windows: Windows) -> Tensor:
    """The real model's centroids on `windows`, [blocks, F, w]."""

    def attend(labels: Labels, layer: int, attention: Attention) -> Tensor:
        return attention.output()

    return _centroids(model, field, windows, attend, "Measuring centroids")


@torch.no_grad()
def _centroids(
    model: Model,
    field: MeanField,
    windows: Windows,
    attend: Callable[[Labels, int, Attention], Tensor],
    label: str,
) -> Tensor:
    types, width, device = field.types, field.architecture.width, model.device
    tables = [
        TypeMeans(types.tracked, width, model.precision, device)
        for _ in range(rollout_depth(field))
    ]
    counts = torch.zeros(len(types.class_of_row), dtype=torch.int64, device=device)
    for batch in batches(windows, batch_tokens(model), label):
        tokens = batch.to(device)
        labels = field.labels(tokens)
        groups = TypeGroups(labels.rows, counts, labels.real)
        outputs = block_outputs(model, tokens, partial(attend, labels), range(len(tables)))
        for means, output in zip(tables, outputs, strict=True):
            model.backend.add_means(means, output, groups)
    return torch.stack([means.result() for means in tables])
