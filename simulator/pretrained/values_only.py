"""Leaving out the queries and keys, for a run that brings its own attention."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attnfield.simulator.pretrained import fast_layers
from attnfield.simulator.pretrained.attention import softmax_in
from attnfield.simulator.pretrained.borrowing import Override
from attnfield.simulator.pretrained.runner import Runner
from attnfield.theory.core.model import Attention
from attnfield.theory.core.patterns import for_heads

type Forward = Callable[[Tensor], Tensor]


def without_queries_and_keys(
    runner: Runner, layer: int, residual: Tensor, tokens: Tensor
) -> list[Override]:
    """Forwards for a block's linear layers that give 0 wherever only a query or key would read.

    Gradients on the probe `residual` [B, T, w] find those outputs, so no layout is known by name.
    """
    linears = list(filter(fast_layers.is_plain_linear, runner.blocks[layer].modules()))
    with runner.running(layer):
        forwards = [linear.forward for linear in linears]
        weights = [fast_layers.weight_of(linear) for linear in linears]
        biases = [linear._parameters["bias"] for linear in linears]
    nudges = [weight.new_zeros(len(weight), requires_grad=True) for weight in weights]
    nudged = {
        linear: partial(_nudged, forward, nudge)
        for linear, forward, nudge in zip(linears, forwards, nudges, strict=True)
    }
    probe = runner.overridden({layer: fast_layers.as_overrides(nudged)})
    seen: list[Attention] = []

    def attend(attention: Attention) -> Tensor:
        seen.append(attention)
        return for_heads(attention.values, attention.pattern.extent.heads)

    with torch.enable_grad():
        output = probe.block(layer, residual, tokens, attend)
        pattern = softmax_in(seen[0].pattern)
        attended = _reaching(nudges, pattern.queries, pattern.keys)
        needed = _reaching(nudges, output)
    partials = {
        linear: _Partial(weight, bias, used | ~read, runner.may_pack)
        for linear, weight, bias, read, used in zip(
            linears, weights, biases, attended, needed, strict=True
        )
        if (read & ~used).any()
    }
    return fast_layers.as_overrides(partials)


def _nudged(forward: Forward, nudge: Tensor, inputs: Tensor) -> Tensor:
    return forward(inputs) + nudge


def _reaching(nudges: list[Tensor], *results: Tensor) -> list[Tensor]:
    """For each nudge [n], which entries change the results, [n] of bool."""
    joined = torch.cat([result.flatten().float() for result in results])
    # Uneven weights, since a norm makes a plain sum constant.
    total = joined @ torch.arange(len(joined), device=joined.device).float().sin()
    gradients = torch.autograd.grad([total], nudges, retain_graph=True, materialize_grads=True)
    return [gradient != 0 for gradient in gradients]


class _Partial:
    """A linear layer that computes the outputs `kept` [n] of bool, and gives 0 for the others."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kept: Tensor, pack: bool):
        edges = np.flatnonzero(np.diff(kept.cpu().numpy(), prepend=False, append=False))
        self.runs, self.width = edges.reshape(-1, 2).tolist(), len(kept)
        self.product = fast_layers.product(weight[kept], None if bias is None else bias[kept], pack)

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = inputs.new_zeros(*inputs.shape[:-1], self.width)
        if self.runs:
            parts = self.product(inputs).split([stop - start for start, stop in self.runs], -1)
            for (start, stop), part in zip(self.runs, parts, strict=True):
                outputs[..., start:stop] = part
        return outputs
