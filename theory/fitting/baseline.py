"""How far each head deviates on ordinary text, position by position: a score's denominator.

The energy e = ‖δ W_O‖² of a head that is seldom active is heavy-tailed, so its mean over a little
held-out text is poor. The output's spread c is known on the fitted text too, and corrects it:

    baseline = mean e + β·(mean c over all text - mean c over the held-out text)

for each band of positions, with β the slope of e on c. Noisy bands are then smoothed.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfield.theory.analysis.deviation import energy, output_metrics
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.metrics import log_jackknife_terms
from attnfield.theory.analysis.unseen_values import UnseenValues
from attnfield.theory.core.bands import by_position, position_bands
from attnfield.theory.core.blocks import attentions
from attnfield.theory.core.documents import DocumentWindows, document_groups
from attnfield.theory.core.model import Attention, Model, batch_tokens
from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.trees import map_tensors, with_parts
from attnfield.theory.core.windows import Windows, batches
from attnfield.theory.field.mean_field import BaselineNoise, MeanField
from attnfield.theory.fitting.band_smoothing import smoothed
from attnfield.theory.fitting.output_spread import OutputSums, Spread

FLOOR = 1e-4
"""The least baseline, as a share of the head's output energy. A planted head's own is zero."""
GROUPS = 24
"""Of documents, each of which the jackknife leaves out in turn."""
SHORT_CONTEXT, _SHORT_STRIDE, _MOST_SHORT_WINDOWS = 16, 64, 1024
_ROUNDING = 1e-9
"""A share of the output's energy that counts as none."""
_UNMEASURED_ERROR = 0.5
"""Of the log of a baseline, in a band that under two groups reach."""
_PLACEMENT = 0.15
"""Prompts begin where a document does, and windows of running text anywhere. That moves a head's
energy by about this share of its scatter between windows, or of itself if that is less."""


@dataclass(frozen=True)
class Baseline:
    """The parts of a `LayerField` that held-out text gives."""

    baseline: Tensor
    noise: BaselineNoise | None
    explained: Tensor


@torch.no_grad()
def measure_baselines(
    model: Model,
    field: MeanField,
    held_out: Windows,
    fitted: OutputSums | None = None,
) -> dict[int, Baseline]:
    """The baseline of each fitted layer.

    Args:
        model: the field's.
        field: on the model's device.
        held_out: windows that were not fitted, as `DocumentWindows` if they share documents.
        fitted: sums over the fitted text, if `held_out` is text of the same kind.
    """
    text = DocumentWindows.of(held_out)
    groups = document_groups(text.documents, GROUPS)
    sums = _HeldOutSums(model, field, int(groups.max()) + 1, fitted)
    sums.add(text, groups, "Measuring baselines")
    whole = torch.cat([table[[0, 2]] for table in sums.moments.values()], dim=1)
    explained = {layer: sums.explained(layer) for layer in field.layers}
    sums.add(*_short_windows(model, text, groups))
    # Every layer's heads at once.
    moments = torch.cat(list(sums.moments.values()), dim=1)
    spread = Spread(*map(torch.cat, zip(*sums.spreads.values(), strict=True))) if fitted else None
    means, errors = _estimate(moments, whole, spread, field.context)
    assumed = _UNMEASURED_ERROR * ((moments[0] > 0).sum(1) < 2).double()
    if text.joined:
        windows = [len(text), *([spread.counts[0, :, 0].sum()] if spread else [])]
        scatter = _scatter(means, errors, windows, field.context)
        assumed = assumed.hypot(_PLACEMENT * scatter.clamp_max(1))
    errors[0] = torch.cat([errors[0], assumed[:, None]], dim=1)
    tables = by_position(means, field.context), *errors
    found, heads = {}, model.architecture.heads
    for layer, baseline, by_held_out, *by_fitted in zip(
        field.layers, *(table.split(heads) for table in tables), strict=True
    ):
        noise = BaselineNoise(by_held_out, by_fitted[0] if fitted else None, sums.dimensions(layer))
        found[layer] = Baseline(baseline, noise if groups.any() else None, explained[layer])
    return map_tensors(found, lambda tensor: tensor.to(model.precision, copy=True))


def with_baselines(field: MeanField, baselines: dict[int, Baseline]) -> MeanField:
    """`field`, with what `measure_baselines` gave in place of its own."""
    layers = {
        layer: with_parts(field.layers[layer], **vars(parts)) for layer, parts in baselines.items()
    }
    return with_parts(field, layers=layers)


class _HeldOutSums:
    """`moments` are the sums of 1, e, c, e·c, c², and the output's energy about 0 and about its
    mean, [7, H, G, bands]."""

    def __init__(self, model: Model, field: MeanField, groups: int, fitted: OutputSums | None):
        shape, self.model, self.field = model.architecture, model, field
        self.metrics = output_metrics(model, field.layers) if fitted is None else fitted.metrics
        self.spreads = {} if fitted is None else {n: fitted.spread(n) for n in field.layers}
        self.unseen = UnseenValues(model, field)
        self.bands = position_bands(field.context, model.device)
        zeros, size = self.bands.new_zeros, shape.head_dim
        self.moments = {n: zeros(7, shape.heads, groups, self.bands.shape[1]) for n in field.layers}
        self.squares = {layer: zeros(shape.heads, size, size) for layer in field.layers}
        """Σ δᵀδ"""

    def add(self, windows: Windows, groups: np.ndarray, label: str | None = None) -> None:
        model, left = self.model, torch.from_numpy(groups).to(self.model.device)
        for tokens in batches(windows, batch_tokens(model), label):
            expectation = Expectation(model, self.field, tokens.to(model.device), self.unseen)
            record, left = (
                partial(self._record, expectation, left[: len(tokens)]),
                left[len(tokens) :],
            )
            for _ in attentions(model, expectation.tokens, self.field.depth, record):
                pass

    def explained(self, layer: int) -> Tensor:
        sums = self.moments[layer][..., int(self.field.types.has_start) :].sum((2, 3))
        # An output that does not vary leaves nothing to explain.
        return 1 - ratio(sums[1], torch.maximum(sums[6], _ROUNDING * sums[5]))

    def dimensions(self, layer: int) -> Tensor:
        square = self.squares[layer] @ self.metrics[layer].double()
        rounding = _ROUNDING * self.moments[layer][5].sum((1, 2))
        trace, of_square = square.diagonal(0, 1, 2).sum(1), (square * square.mT).sum((1, 2))
        return ratio(trace**2 + rounding**2, of_square + rounding**2, 1)

    def _record(
        self, expectation: Expectation, groups: Tensor, layer: int, attention: Attention
    ) -> Tensor:
        outputs, real = attention.output(), expectation.labels.real
        if layer not in self.moments:
            return outputs
        backend, bands = self.model.backend, self.bands[: real.shape[1]]
        size = partial(energy, metric=self.metrics[layer], backend=backend)
        scale = self.model.output_scale(layer, outputs)
        scale = real if scale is None else scale * real
        delta = (outputs - expectation.mix(layer, expectation.values(layer))).mul_(scale[..., None])
        e, c = size(delta).double(), bands.new_zeros(())
        if layer in self.spreads:
            c = size(outputs - (bands @ self.spreads[layer].centre).to(outputs)[:, None]) * real
        mean = self.field.layers[layer].mean_output[:, None, None]
        about = (size(vectors) * scale**2 for vectors in (outputs, outputs - mean))
        parts = torch.broadcast_tensors(real, e, c, e * c, c * c, *about)
        self.moments[layer].index_add_(2, groups, torch.stack([p.double() for p in parts]) @ bands)
        self.squares[layer] += backend.matmul(delta.flatten(1, 2).mT, delta.flatten(1, 2))
        return outputs


def _short_windows(
    model: Model, text: DocumentWindows, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Short stretches of running text as windows of their own, and their groups.

    Deviation changes fastest over the first positions, and whole windows give few samples there.
    """
    start = model.architecture.start_token
    firsts = np.arange(_SHORT_STRIDE // 2, text.shape[1] - SHORT_CONTEXT + 1, _SHORT_STRIDE)
    if not (text.joined and model.architecture.causal and len(firsts)) or start is None:
        return np.empty((0, SHORT_CONTEXT), dtype=np.int64), groups[:0]
    step = -(-len(text) * len(firsts) // _MOST_SHORT_WINDOWS)
    pieces = text.only(np.arange(0, len(text), step))[:][
        :, firsts[:, None] + np.arange(SHORT_CONTEXT)
    ]
    pieces[..., 0] = start
    return pieces.reshape(-1, SHORT_CONTEXT), groups[::step].repeat(len(firsts))


def _estimate(
    moments: Tensor, whole: Tensor, fitted: Spread | None, context: int
) -> tuple[Tensor, list[Tensor]]:
    """The baseline [H, bands], and its jackknife errors over held-out and any fitted groups.

    `whole` [2, H, G, bands] has the count and Σ c of the held-out windows without the short ones.
    """
    held, errors_of = moments.sum(2, keepdim=True), partial(log_jackknife_terms, dim=1)
    if fitted is None:
        # With nothing known beyond the held-out text, c corrects nothing.
        nothing = torch.zeros_like(whole[:, :, :1])
        return _regressed(held, nothing)[:, 0], [errors_of(_regressed(held - moments, nothing))]
    others = torch.stack([fitted.counts, fitted.sums])
    everything = others.sum(2, keepdim=True) + whole.sum(2, keepdim=True)
    errors = [
        errors_of(_regressed(held - moments, everything - whole)),
        errors_of(_regressed(held, everything - others)),
    ]
    variances = torch.cat(errors, dim=1).square().sum(1)
    means, slopes = smoothed(_regressed(held, everything)[:, 0], variances, context)
    return means, [terms @ slopes.mT for terms in errors]


def _scatter(means: Tensor, errors: list[Tensor], windows: list[Any], context: int) -> Tensor:
    """[H, 1], the relative deviation of one window's energy, from the errors that many leave."""
    shares = means * position_bands(context, means.device).sum(0)
    shares = ratio(shares, shares.sum(1, keepdim=True))[..., None]
    variances = [
        count * (terms @ shares).square().sum(1)
        for terms, count in zip(errors, windows, strict=True)
    ]
    return torch.stack(variances).sum(0).sqrt()


def _regressed(held: Tensor, everything: Tensor) -> Tensor:
    """The baseline from held-out moments [7, ..., bands] and all text's count and Σ c."""
    count = held[0]
    e, c, ec, cc, output = (ratio(total, count) for total in held[1:6])
    target = ratio(everything[1], everything[0], c)
    scale = (target + target.mean(-1, keepdim=True) + FLOOR * output) ** 2
    # The small addition gives no slope where c varies by rounding alone.
    covariance, variance = (
        (ratio(count, scale) * moment).sum(-1, keepdim=True)
        for moment in (ec - e * c, cc - c * c + 1e-6 * scale)
    )
    corrected = e + ratio(covariance, variance).clamp_min(0) * (target - c)
    # A straight line would carry a burst in the held-out text to a baseline below zero.
    corrected = torch.maximum(corrected, e * ratio(target, c, 1.0).clamp_max(1))
    reached = (count > 0) * torch.arange(count.shape[-1], device=count.device)
    nearest = reached.cummax(-1).values.expand_as(corrected)
    return torch.maximum(corrected, FLOOR * output).gather(-1, nearest)
