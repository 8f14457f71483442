"""How far each head's output strays from its mean, over all the fitted text.

c = ‖(o - ō) W_O‖² follows the deviation's energy closely and needs no field, so the fit can sum it
as it goes. It is the baseline's control variate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory.analysis.deviation import energy, output_metrics
from attnfield.theory.core.bands import position_bands
from attnfield.theory.core.model import Model
from attnfield.theory.core.ratio import ratio

SAMPLES_PER_BAND = 12
"""In one window. More would add little, since windows differ more than their tokens average out."""


class Spread(NamedTuple):
    """One layer's c, by group of documents and band of positions."""

    centre: Tensor
    """ō, [H, bands, d]"""
    sums: Tensor
    """Σ c, [H, G, bands]"""
    counts: Tensor
    """[H, G, bands]"""


class OutputSums:
    """Σ o and Σ ‖o W_O‖² by group and band: 8·G·bands·(d + 1) bytes for each head.

    A wide band is sampled at evenly spaced positions, which move on by one in each window.
    """

    def __init__(self, model: Model, layers: list[int], context: int, groups: int):
        shape, device = model.architecture, model.device
        self.backend, self.metrics = model.backend, output_metrics(model, layers)
        sizes = position_bands(context).sum(0).long()
        samples = sizes.clamp_max(SAMPLES_PER_BAND)
        band = torch.arange(len(sizes)).repeat_interleave(samples)
        steps = torch.cat([torch.arange(count) for count in samples.tolist()])
        tables = (sizes.cumsum(0) - sizes)[band], steps * sizes[band] // samples[band], sizes[band]
        self._firsts, self._steps, self._sizes = torch.stack(tables).to(device)
        weights = torch.nn.functional.one_hot(band).double() * sizes / samples
        self._weights = weights.T.to(device)
        """[bands, samples]: for how many positions each sample stands."""
        zeros = self._weights.new_zeros
        self.counts = zeros(groups, len(sizes))
        self.outputs = {n: zeros(*self.counts.shape, shape.heads, shape.head_dim) for n in layers}
        self.energies = {n: zeros(*self.counts.shape, shape.heads) for n in layers}

    def begin(self, first: int, groups: Tensor, real: Tensor) -> None:
        """Begin a batch of the windows from number `first` on, which are in `groups` [B] and have
        text where `real` [B, T] holds."""
        count, length = real.shape
        windows = torch.arange(count, device=real.device)[:, None]
        positions = self._firsts + (self._steps + first + windows) % self._sizes
        self._tokens = windows * length + positions.clamp_max(length - 1)
        counted = real.flatten()[self._tokens] & (positions < length)
        self._groups, self._pool = groups, self._weights * counted[:, None]
        self.counts.index_add_(0, groups, self._pool.sum(2))

    def add(self, layer: int, outputs: Tensor) -> None:
        """Add a layer's `outputs` on that batch, [H, B, T, d]."""
        by_token = outputs.permute(1, 2, 0, 3).flatten(0, 1)
        sampled = by_token.index_select(0, self._tokens.flatten()).unflatten(0, self._tokens.shape)
        energies = energy(sampled.permute(2, 0, 1, 3), self.metrics[layer], self.backend)
        by_band = self._pool @ energies.permute(1, 2, 0).double()
        self.energies[layer].index_add_(0, self._groups, by_band)
        pooled = self._pool.to(outputs) @ sampled.flatten(2)
        self.outputs[layer].flatten(2).index_add_(0, self._groups, pooled.double())

    def state(self) -> list[Tensor]:
        return [self.counts, *self.outputs.values(), *self.energies.values()]

    def spread(self, layer: int) -> Spread:
        """The sums are those to be expected of other text, which had no part in the centre."""
        outputs, total = self.outputs[layer].permute(2, 0, 1, 3), self.counts.sum(0)
        centre = outputs.sum(1) / total.clamp_min(1)[:, None]
        mapped = (centre @ self.metrics[layer].double())[:, None]
        cross = torch.linalg.vecdot(2 * outputs - self.counts[..., None] * centre[:, None], mapped)
        sums = (self.energies[layer].permute(2, 0, 1) - cross).clamp_min(0)
        samples = total / self._weights.amax(1)
        counts = (self.counts * (samples > 1)).expand_as(sums)
        return Spread(centre, sums * ratio(samples + 1, samples - 1), counts)
