"""Each head's first-order effect on a metric m: what m loses if its output is replaced.

    effect_i = ∂m/∂o_i · (o_i - r_i),    o_i = Σ_j A_ij·v_j,    r_i = Σ_j Â_ij·v̄_j

The reference r is the mean field, so that o - r is δ. On a contrast prompt it has that prompt's
attention and values for Â and v̄. The effect is linear in o - r, so it splits exactly into
routing and values, as δ does, and by key j.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from attnfield.theory.analysis.deviation import Terms
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention, Model
from attnfield.theory.core.patterns import Pattern, for_heads, pieces
from attnfield.theory.core.ratio import ratio


class Trace(NamedTuple):
    """What a forward and a backward pass leave of one layer."""

    attention: Attention
    outputs: Tensor
    """o, [H, B, T, d]"""
    gradient: Tensor
    """∂m/∂o, [H, B, T, d]"""


class Mixture(NamedTuple):
    """A reference that is some pattern times some values [Hv, B, T, d]."""

    pattern: Pattern
    values: Tensor


type Reference = Mixture | Tensor
"""A tensor is a constant output for each head, [H, d]. All of its effect counts as `values`."""


def backward_pass(
    model: Model, tokens: Tensor, layers: Collection[int], readout: Callable[[Tensor], Tensor]
) -> tuple[Tensor, dict[int, Trace]]:
    """Run the model on `tokens` [B, T], and differentiate the sum of a metric.

    Args:
        model: the model.
        tokens: the batch. No window may have a say in another's metric.
        layers: those whose traces are wanted.
        readout: from the last block's output [B, T, w] to the metric of each prompt.

    Returns:
        The metric, and each layer's trace.
    """
    seen: dict[int, tuple[Attention, Tensor]] = {}

    def attend(layer: int, attention: Attention) -> Tensor:
        outputs = attention.output()
        if layer in layers:
            seen[layer] = attention, outputs.requires_grad_()
        return outputs

    with torch.enable_grad():
        metric = readout(run_blocks(model, tokens, attend))
        if not metric.requires_grad:
            raise AttnfieldError("the metric has no gradient: compute it from the logits in torch")
        heads = [outputs for _, outputs in seen.values()]
        gradients = torch.autograd.grad(metric.sum(), heads, materialize_grads=True)
    traces = {
        layer: Trace(attention, outputs.detach(), gradient)
        for (layer, (attention, outputs)), gradient in zip(seen.items(), gradients, strict=True)
    }
    return metric.detach(), traces


@torch.no_grad()
def term_effects(trace: Trace, terms: Terms) -> Tensor:
    """The effect of δ at each position, and that of its routing term, [2, H, B, T]."""
    return torch.stack([vecdot(trace.gradient, term) for term in (terms.total, terms.routing)])


@torch.no_grad()
def query_effects(trace: Trace, reference: Reference) -> Tensor:
    """The same against any reference."""
    attention, outputs, gradient = trace
    if isinstance(reference, Tensor):
        total = vecdot(gradient, outputs - reference[:, None, None])
        return torch.stack([total, torch.zeros_like(total)])
    expected = attention.backend.attend(*reference)
    terms = outputs - expected, attention.output(reference.values) - expected
    return torch.stack([vecdot(gradient, term) for term in terms])


def token_merits(effects: Tensor, scores: Tensor | float) -> Tensor:
    """A prompt's largest effect at any one token, times its score, [..., T] and [...] -> [...].

    A head in a circuit acts at a few tokens. Outside it, many small effects add up or cancel by
    chance. The score, which is near 1 where a deviation is ordinary, takes out those that remain.
    """
    return effects.abs().amax(-1) * scores


@torch.no_grad()
def key_effects(trace: Trace, reference: Reference, queries: Tensor) -> Tensor:
    """The effect and its routing term by key, [2, H, B, T], summed over `queries` [B, T] of bool.

    Key j has Σ_i ∂m/∂o_i · (A_ij·v_j - Â_ij·v̄_j). A constant reference is shared out as A is.
    """
    attention, heads = trace.attention, len(trace.outputs)
    gradient = trace.gradient * queries[..., None]
    received = _transposed(attention.pattern, gradient)
    real = vecdot(received, for_heads(attention.values, heads))
    if isinstance(reference, Tensor):
        mass = attention.output(torch.ones_like(attention.values[..., :1]))
        shared = _transposed(attention.pattern, ratio(gradient, mass))
        total = real - vecdot(shared, reference[:, None, None])
        return torch.stack([total, torch.zeros_like(total)])
    values = for_heads(reference.values, heads)
    expected = vecdot(_transposed(reference.pattern, gradient), values)
    return torch.stack([real - expected, vecdot(received, values) - expected])


def _transposed(pattern: Pattern, vectors: Tensor) -> Tensor:
    """Σ_i weight_ij · vectors_i, [H, B, T, d] -> the same."""
    sums = torch.zeros_like(vectors)
    for span, weights in pieces(pattern):
        sums[:, span.windows, : span.keys] += weights.mT @ vectors[:, span.windows, span.queries]
    return sums
