"""Three ways to find the heads that carry a task, and the vector that each head contributes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.fields.binding import BoundField
from attnfield.inputs.probes import Question, chain_prompt
from attnfield.inputs.prompts import prompt_batches
from attnfield.simulator.pretrained.branching import Branches
from attnfield.theory.analysis.deviation import deviations
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.unseen_values import UnseenValues
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.model import Attention, Model
from attnfield.theory.core.progress import track
from attnfield.theory.core.ratio import ratio

type Chains = Sequence[Sequence[Question]]


class Ranking(NamedTuple):
    layers: list[int]
    merits: Tensor
    """[orders, layers, H]: one or more ways to order the heads, for validation to choose from."""
    vectors: Tensor
    """[layers, H, w]"""

    def best(self, count: int) -> Iterator[tuple[list[tuple[int, int]], Tensor]]:
        """In each order, the top heads and the sum of their vectors."""
        heads = self.vectors.shape[1]
        for top in self.merits.flatten(1).topk(count).indices:
            names = [(self.layers[index // heads], index % heads) for index in top.tolist()]
            yield names, self.vectors.flatten(0, 1)[top].sum(0)


@torch.no_grad()
def by_deviation(bound: BoundField, chains: Chains) -> Ranking:
    """A head's vector is its mean δ W_O where the questions end. No contrast prompt is needed.

    Its merit is that vector's energy over a baseline at those positions: its layer's mean, or
    the geometric mean of that and its own. Its own alone would favour heads that are usually
    silent and add nothing, and which heads those are changes with the fitted corpus.
    """
    model, field = bound.model, bound.mean_field
    sums: dict[int, Tensor] = {}
    unseen = UnseenValues(model, field)
    visits = torch.zeros(field.context, device=model.device, dtype=model.precision)
    for _, tokens, marked in prompt_batches(model, [chain_prompt(chain) for chain in chains]):
        visits[: tokens.shape[1]] += marked.sum(0)
        places = marked.flatten().nonzero()[:, 0]
        for layer, terms in deviations(Expectation(model, field, tokens, unseen)):
            sums[layer] = sums.get(layer, 0) + terms.total.flatten(1, 2)[:, places].sum(1)
    vectors = _in_residual(model, {layer: total / visits.sum() for layer, total in sums.items()})
    own = field.baselines @ visits / visits.sum()
    layer_mean = own.mean(1, keepdim=True).expand_as(own)
    baselines = torch.stack([layer_mean, (layer_mean * own).sqrt()])
    return Ranking(list(sums), ratio(vectors.square().sum(-1), baselines), vectors)


@torch.no_grad()
def by_mediation(bound: BoundField, chains: Chains, shuffled: Chains) -> Ranking:
    """Todd et al., arXiv:2310.15213. A head's vector is its mean output where the questions end.

    Its merit is its average indirect effect: the rise in the probability of the right answer's
    first token when that mean is patched into prompts with shuffled labels. All of a layer's
    heads are patched in one batch, and only the patched position is run again.
    """
    decoder, layers = bound.decoder, list(bound.mean_field.layers)
    heads = decoder.architecture.heads
    outputs, scaled = _mean_outputs(decoder, chains, layers)
    own_variant = torch.eye(heads, dtype=torch.bool, device=decoder.device)[:, None, None, :, None]
    effects = torch.zeros(len(layers), heads, device=decoder.device, dtype=decoder.precision)
    for chain in track(shuffled, "Patching heads"):
        as_batch = partial(torch.tensor, device=decoder.device)
        ids, marked = chain_prompt(chain)
        branches = Branches(decoder, as_batch(ids)[None], as_batch([marked]))
        answers = as_batch([[question.answer[0] for question in chain]])
        before = decoder.losses(branches.inputs[-1], answers).neg().exp()
        for row, layer in enumerate(layers):
            variants = branches.inputs[layer][:, :, None].expand(-1, -1, heads, -1)
            patch = partial(_patched, own_variant, outputs[layer])
            states = branches.resume(layer, variants, patch)
            after = decoder.losses(states, answers[..., None].expand(-1, -1, heads)).neg().exp()
            effects[row] += (after - before[..., None]).sum((0, 1))
    return Ranking(layers, effects[None] / sum(map(len, shuffled)), _in_residual(decoder, scaled))


@torch.no_grad()
def at_random(bound: BoundField, chains: Chains, seed: int) -> Ranking:
    """The vectors of causal mediation, in a random order."""
    model, layers = bound.model, list(bound.mean_field.layers)
    vectors = _in_residual(model, _mean_outputs(model, chains, layers)[1])
    merit = torch.rand(vectors.shape[:2], generator=torch.Generator().manual_seed(seed))
    return Ranking(layers, merit[None].to(vectors.device), vectors)


def _patched(where: Tensor, means: Tensor, outputs: Tensor) -> Tensor:
    return torch.where(where, means[:, None, None, None], outputs)


def _mean_outputs(
    model: Model, chains: Chains, layers: list[int]
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Mean head outputs [H, d] where the questions end: as they are, and under `output_scale`."""
    plain: dict[int, Tensor] = {}
    scaled: dict[int, Tensor] = {}
    count = sum(map(len, chains))

    def attend(places: Tensor, layer: int, attention: Attention) -> Tensor:
        outputs = attention.output()
        scale = model.output_scale(layer, outputs)
        found = outputs.flatten(1, 2)[:, places] / count
        plain[layer] = plain.get(layer, 0) + found.sum(1)
        found = found if scale is None else found * scale.flatten()[places, None]
        scaled[layer] = scaled.get(layer, 0) + found.sum(1)
        return outputs

    for _, tokens, marked in prompt_batches(model, [chain_prompt(chain) for chain in chains]):
        record = partial(attend, marked.flatten().nonzero()[:, 0])
        run_blocks(model, tokens, record, range(layers[-1] + 1))
    return plain, {layer: scaled[layer] for layer in layers}


def _in_residual(model: Model, outputs: dict[int, Tensor]) -> Tensor:
    """[H, d] by layer -> [layers, H, w]."""
    return torch.stack([(outputs[n][:, None] @ model.output_maps(n))[:, 0] for n in outputs])
