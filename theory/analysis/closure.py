"""The closure: each type's mean representation, from the field's statistics and the weights alone.

The centroid rollout has the right mean attention, K, and no variation within a type. Windows drawn
from the class chain vary, but only roughly as text does, and they are few. So a head's output is

    o_i = Σ_j Â_ij v_j  +  (K v̄)[s] - mean over the drawn tokens of type s of Σ_j Â_ij v̄[τ_j]

with v̄ the closure's own mean values. The kernel sets the mean, and the drawn windows give what it
leaves out: the covariance of attention with value, and the spread that the norms and the MLP see.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from attnfield.theory.analysis.drawn_batch import DrawnBatch, drawn_batches
from attnfield.theory.analysis.drawn_windows import Law, draw
from attnfield.theory.analysis.rollout import as_head_outputs, rollout_depth, type_values
from attnfield.theory.core.blocks import attention_of
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention, Model, batch_tokens
from attnfield.theory.core.placement import moved
from attnfield.theory.core.progress import track
from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.field.mean_field import MeanField

TOKENS = 20_000
NO_CHAIN = (
    "the field holds no class chain for the closure to draw from, since attnfield 0.2 or older "
    "fitted it: fit it again"
)
_PROBE_SHARE = 0.55


@torch.no_grad()
def closure_rollout(
    model: Model, field: MeanField, law: Law = "closure", tokens: int = TOKENS, seed: int = 0
) -> Tensor:
    """Each tracked type's predicted centroid after every block, [blocks, F, w].

    It reads no text, no measured activation and none of the model's own attention.

    Args:
        model: gives the embeddings, values, output maps, norms and MLPs.
        field: gives K, Â and the class chain.
        law: what the windows are drawn from.
        tokens: about how many pass through the blocks, probes included.
        seed: fixes the draw.
    """
    if field.chain is None:
        raise AttnfieldError(NO_CHAIN)
    depth, types = rollout_depth(field), map_tensors(field.types, Tensor.cpu)
    # Without a mask, later tokens would have to see a probe.
    probes = round(_PROBE_SHARE * tokens) if field.architecture.causal else 0
    drawn = draw(field.chain, types, law, tokens - probes, probes, seed)
    batches = drawn_batches(model, field, drawn, batch_tokens(model))
    population = _Population(model.values_only(), field, batches)
    return torch.stack([population.advance(layer) for layer in track(range(depth), "Closure")])


class _Population:
    """All drawn tokens. They go through a block together, since their means feed back."""

    def __init__(self, model: Model, field: MeanField, batches: list[DrawnBatch]):
        self.model, self.field, self.batches, types = model, field, batches, field.types
        self.present, kinds = torch.cat([b.rows for b in batches]).unique(return_inverse=True)
        """The U rows that occur."""
        self.kinds = kinds.split([len(batch.rows) for batch in batches])
        """For each batch, its tokens' places among them."""
        self.sizes = kinds.bincount().to(model.precision)
        # Probes would make a class's tracked types too frequent in its mean.
        natural = torch.cat([b.natural_rows for b in batches]).bincount(minlength=types.seen)
        self.weights = natural[self.present].to(model.precision) + 1e-3
        self.classes = types.class_of_row[self.present]
        self.groups = self.present.where(self.present < types.tracked, types.tracked + self.classes)
        """[U]: a tracked type has its mean output set alone, and the others with their class."""

    def advance(self, layer: int) -> Tensor:
        """Run one block, and give the tracked types' means after it, [F, w]."""
        model, types = self.model, self.field.types
        outputs, gaps = self._outputs_and_gaps(layer)
        for batch, kinds, output in zip(self.batches, self.kinds, outputs, strict=True):
            attend = partial(_given, output.add_(gaps[self.groups[kinds]]))
            batch.states = model.block(layer, batch.states, batch.tokens, attend)
        means = self._by_type(batch.states[:, 0].to(model.precision) for batch in self.batches)
        return self._for_types(means, types.tracked).clone()

    def _outputs_and_gaps(self, layer: int) -> tuple[list[Tensor], Tensor]:
        """Â v for each batch, [N, H, d], and what K adds to it for each group, [F + C, H, d]."""
        model, fitted, types = self.model, self.field.layers[layer], self.field.types
        values = [
            type_values(attention_of(model, layer, batch.states, batch.tokens)).contiguous()
            for batch in self.batches
        ]
        means, outputs = self._by_type(values), []
        kernel = moved(fitted.context, means.device)

        def from_means(batch: DrawnBatch, kinds: Tensor) -> Tensor:
            """Â v̄, with Â v kept on the way."""
            both = batch.mix(kernel, torch.cat([values.pop(0), means[kinds]], dim=2))
            output, rest = both.chunk(2, dim=2)
            outputs.append(output.contiguous())
            return rest

        wanted = fitted.corpus.apply(self._for_types(means, types.seen), types, model.backend)
        found = self._by_type(map(from_means, self.batches, self.kinds, strict=True))
        gaps = wanted[self.present].sub_(found)
        return outputs, _means(gaps, self.groups, types.tracked + types.class_count, self.sizes)

    def _by_type(self, by_batch: Iterable[Tensor]) -> Tensor:
        """The means of the types that occur, from each batch's [N, ...]: [U, ...]."""
        sums = torch.empty(0)
        for kinds, vectors in zip(self.kinds, by_batch, strict=True):
            if not len(sums):
                sums = vectors.new_zeros(len(self.present), *vectors.shape[1:])
            sums.index_add_(0, kinds, vectors.contiguous())
        return sums.div_(_column(self.sizes, sums))

    def _for_types(self, means: Tensor, count: int) -> Tensor:
        """[U, ...] -> [count, ...]. A type not drawn gets its class's mean, or else the text's."""
        types, text = self.field.types, slice(int(self.field.types.has_start), None)
        overall = torch.tensordot(self.weights[text] / self.weights[text].sum(), means[text], 1)
        by_class = _means(means, self.classes, types.class_count, self.weights, overall)
        table = by_class[types.class_of_row[: count + 1]]
        return table.index_copy_(0, self.present.clamp_max(count), means)[:count]


def _given(outputs: Tensor, attention: Attention) -> Tensor:
    return as_head_outputs(outputs, outputs.shape[1])


def _means(
    vectors: Tensor, groups: Tensor, count: int, weights: Tensor, otherwise: Tensor | float = 0.0
) -> Tensor:
    """The weighted mean of `vectors` [U, ...] in each of `count` groups."""
    sums = vectors.new_zeros(count, *vectors.shape[1:])
    sums.index_add_(0, groups, vectors * _column(weights, vectors))
    totals = weights.new_zeros(count).index_add_(0, groups, weights)
    return ratio(sums, _column(totals, vectors), otherwise)


def _column(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))
