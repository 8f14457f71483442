"""A one-head model that plays back given attention and values, for the estimator to measure."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.model import SyntheticModel
from attnfield.theory.model import Attend, own_output
from attnfield.theory.products import mix
from attnfield.theory.tiles import Tile, spans


@dataclass(frozen=True)
class _GivenAttention:
    weights: Tensor
    """[1, B, T, T]"""
    values: Tensor

    def tiles(self) -> Iterator[Tile]:
        _, windows, length, _ = self.weights.shape
        for span in spans(1, windows, length, False, self.weights.device):
            yield Tile(span, self.weights[span.heads, span.windows, span.queries].contiguous())

    def output(self, values: Tensor | None = None) -> Tensor:
        return mix(self.tiles(), self.values if values is None else values, 1)


class Replay(SyntheticModel):
    """Its block returns `attention` [B, T, T] @ `values` [B, T, d]. Run it on one whole batch."""

    def __init__(self, types: int, attention: np.ndarray, values: np.ndarray):
        super().__init__(types, Head(), width=values.shape[2], causal=False, start=False)
        self._given = _GivenAttention(torch.tensor(attention)[None], torch.tensor(values)[None])

    def block(
        self, layer: int, residual: Tensor, tokens: Tensor, attend: Attend = own_output
    ) -> Tensor:
        return attend(self._given)[0]
