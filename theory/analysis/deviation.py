"""Mean-field deviation: what a head computes beyond what the token types predict.

    δ_i = Σ_j A_ij·v_j - Σ_j Â_ij·v̄_j = Σ_j (A_ij - Â_ij)·v̄_j + Σ_j A_ij·(v_j - v̄_j)
                                               routing                 values

`values` contains the interaction Σ_j (A_ij - Â_ij)·(v_j - v̄_j).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.backends import Backend
from attnfield.theory.core.blocks import attentions, block_outputs
from attnfield.theory.core.model import Attention, Model
from attnfield.theory.field.mean_field import MeanField

type Read = Callable[[Tensor], None]
"""Is given the last block's output, [B, T, w]."""


class Terms(NamedTuple):
    """Vectors in each head's own space, [H, B, T, d]. `values` is total - routing."""

    total: Tensor
    routing: Tensor
    interaction: Tensor
    output: Tensor
    """A @ v"""


class Energies(NamedTuple):
    """Inner products after W_O, [..., H, B, T]. A term's share is its product with δ over ‖δ‖²."""

    total: Tensor
    """‖δ‖²"""
    routing: Tensor
    """⟨routing, δ⟩"""
    interaction: Tensor
    """⟨interaction, δ⟩"""
    routing_alone: Tensor
    """‖routing‖²"""
    output: Tensor
    """‖A @ v‖²"""


def split_terms(attention: Attention, expectation: Expectation, layer: int) -> Terms:
    both = torch.cat([attention.values, expectation.values(layer)], dim=-1)
    output, real_on_mean = attention.output(both).chunk(2, dim=-1)
    expected_on_real, expected = expectation.mix(layer, both).chunk(2, dim=-1)
    total, routing = output - expected, real_on_mean - expected
    return Terms(total, routing, (output - expected_on_real).sub_(routing), output)


@torch.no_grad()
def deviations(expectation: Expectation, read: Read | None = None) -> Iterator[tuple[int, Terms]]:
    """Run the model on the batch, and yield each fitted layer's terms.

    Where a norm follows W_O, its scale at each position is frozen and folded into the terms.
    With `read`, the pass goes on to the model's end, so that its loss needs no second one.
    """
    model, field, tokens = expectation.model, expectation.field, expectation.tokens
    found: list[Terms] = []

    def attend(layer: int, attention: Attention) -> Tensor:
        if layer not in field.layers:
            return attention.output()
        found.append(split_terms(attention, expectation, layer))
        return found[0].output

    def whole_pass(read: Read) -> Iterator[Tensor]:
        for output in block_outputs(model, tokens, attend):
            yield output
        read(output)

    steps = whole_pass(read) if read else attentions(model, tokens, field.depth, attend)
    for layer, _ in enumerate(steps):
        if found:
            terms = found.pop()
            scale = model.output_scale(layer, terms.output)
            yield layer, terms if scale is None else Terms(*(t * scale[..., None] for t in terms))


def energies(terms: Terms, metric: Tensor, backend: Backend) -> Energies:
    """`metric` is W_O·W_Oᵀ, [H, d, d], so that nothing is widened to the residual stream."""

    def mapped(vectors: Tensor) -> Tensor:
        return backend.matmul(vectors.flatten(1, 2), metric).view(vectors.shape)

    dot, total = torch.linalg.vecdot, mapped(terms.total)
    return Energies(
        dot(terms.total, total),
        dot(terms.routing, total),
        dot(terms.interaction, total),
        dot(terms.routing, mapped(terms.routing)),
        dot(terms.output, mapped(terms.output)),
    )


def energy(vectors: Tensor, metric: Tensor, backend: Backend) -> Tensor:
    """‖x W_O‖², [H, B, T, d] -> [H, B, T], with `metric` as for `energies`."""
    mapped = backend.matmul(vectors.flatten(1, 2), metric).view(vectors.shape)
    return mapped.mul_(vectors).sum(-1)


def output_metrics(model: Model, layers: MeanField | Iterable[int]) -> dict[int, Tensor]:
    """W_O·W_Oᵀ, [H, d, d], for each of `layers` or of a field's fitted ones."""
    layers = layers.layers if isinstance(layers, MeanField) else layers
    maps = ((layer, model.output_maps(layer)) for layer in layers)
    return {layer: matrices @ matrices.mT for layer, matrices in maps}


def batch_energies(
    expectation: Expectation, metrics: dict[int, Tensor], read: Read | None = None
) -> Energies:
    """Every fitted layer's energies on one batch, [layers, H, B, T], from its `deviations`."""
    backend, found = expectation.model.backend, deviations(expectation, read)
    layers = [energies(terms, metrics[layer], backend) for layer, terms in found]
    return Energies(*(torch.stack(parts) for parts in zip(*layers, strict=True)))
