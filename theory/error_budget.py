"""An exact split of the centroid rollout's error, layer by layer.

Write B(x, o) for a block given the input x and the head outputs o, and v(x) for its values. With
μ the measured centroids, μ̂ the predicted ones, ō the measured mean head outputs, v̄ the mean
values, K the whole kernel and K' its factored form, each step changes one thing:

    μ after the block
    B(μ, ō)             the Jensen gap of the MLP and its norm
    B(μ, K v̄)           the covariance of attention with value
    B(μ, K v(μ))        the Jensen gap of the norm before attention
    B(μ, K' v(μ))       class pooling
    B(μ̂, K' v(μ̂))       the error carried in

The differences add up to μ̂ - μ. The identity holds on the windows that the field was fitted to.
"""

from functools import partial

import torch
from torch import Tensor

from attnfield.theory.mean_field import MeanField
from attnfield.theory.model import Attention, Model
from attnfield.theory.rollout import centroid_rollout, measure_centroids, on_types, type_tokens
from attnfield.theory.type_means import Groups, TypeMeans
from attnfield.theory.windows import Windows, batch_tokens, batches


@torch.no_grad()
def budget_terms(model: Model, field: MeanField, windows: Windows) -> dict[str, Tensor]:
    """The four terms of μ̂ - μ, each [blocks, F, w]."""
    types, heads = field.types, field.architecture.heads
    tokens, tracked = type_tokens(field), field.types.tracked
    inputs = [field.inputs, *measure_centroids(model, field, windows, types.seen)[:-1]]
    values_at_mean, pooled = [], []

    def apply_kernel(layer: int, values: Tensor) -> Tensor:
        values_at_mean.append(values.contiguous())
        return field.layers[layer].corpus.apply(values, types)

    for layer, states in enumerate(inputs):
        attend = partial(on_types, partial(apply_kernel, layer), heads)
        pooled.append(model.block(layer, states[:, None], tokens, attend)[:tracked, 0].clone())

    def after_block(layer: int, outputs: Tensor) -> Tensor:
        attend = partial(on_types, lambda _: outputs, heads)
        return model.block(layer, inputs[layer][:tracked, None], tokens[:tracked], attend)[:, 0]

    mixed = _mean_outputs(model, field, windows, values_at_mean)
    mean_output, mean_values, whole_kernel = (
        torch.stack(
            [after_block(layer, outputs[:, :, step]) for layer, outputs in enumerate(mixed)]
        )
        for step in range(3)
    )
    measured, factored = field.centroids[: len(inputs)], torch.stack(pooled)
    return {
        "covariance": mean_values - mean_output,
        "jensen": (mean_output - measured) + (whole_kernel - mean_values),
        "pooling": factored - whole_kernel,
        "carried": centroid_rollout(model, field) - factored,
    }


def _mean_outputs(
    model: Model, field: MeanField, windows: Windows, values_at_mean: list[Tensor]
) -> list[Tensor]:
    """Per layer, [F, H, 3, d]: the means of A v, A v̄ and A v(μ), which are ō, K v̄ and K v(μ)."""
    shape, device, types = field.architecture, model.device, field.types
    size = shape.heads * 3 * shape.head_dim
    means = [TypeMeans(types.tracked, size, model.precision, device) for _ in values_at_mean]
    counts = torch.zeros(types.seen, dtype=torch.int64)

    def attend(layer: int, rows: Tensor, groups: Groups, attention: Attention) -> Tensor:
        by_type = (field.layers[layer].values, values_at_mean[layer])
        stacked = [attention.values, *(table[rows].permute(2, 0, 1, 3) for table in by_type)]
        outputs = attention.output(torch.cat(stacked, dim=-1))
        means[layer].add(outputs.permute(1, 2, 0, 3), groups)
        return outputs[..., : shape.head_dim]

    for batch in batches(windows, batch_tokens(device), "Applying the whole kernel"):
        tokens = batch.to(device)
        rows, residual = types.rows(tokens), model.embed(tokens)
        groups = Groups(rows.cpu(), counts, device)
        for layer in range(len(means)):
            residual = model.block(layer, residual, tokens, partial(attend, layer, rows, groups))
    return [table.result().view(-1, shape.heads, 3, shape.head_dim) for table in means]
