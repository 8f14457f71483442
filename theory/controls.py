"""Kernels that know nothing of the model, for the measured kernel to beat."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnfield.theory.tiles import Tile, spans, visible
from attnfield.theory.type_table import Labels

UNIFORM, COUNTS = 0, 1


def flat_tiles(labels: Labels, sliding_window: int | None) -> Iterator[Tile]:
    """Two heads. UNIFORM attends evenly to the visible keys; COUNTS gives each of them 1."""
    device, (windows, length) = labels.rows.device, labels.rows.shape
    for span in spans(2, windows, length, labels.causal, device):
        mask = visible(span.lags(device), labels.causal, sliding_window).double()
        both = torch.stack([mask / mask.sum(1, keepdim=True), mask])[span.heads, None]
        yield Tile(span, both.expand(span.shape).contiguous())


def keys_per_query(context: int, causal: bool, sliding_window: int | None) -> Tensor:
    """The sum of each row of COUNTS, [T]."""
    up_to_self = (torch.arange(context) + 1).clamp_max(sliding_window or context)
    return up_to_self if causal else up_to_self + up_to_self.flip(0) - 1


def permutations(types: int, has_start: bool, seed: int) -> tuple[Tensor, Tensor]:
    """Orders for the rows and the columns of K. The start type keeps its place in both."""
    generator = torch.Generator().manual_seed(seed)
    fixed = int(has_start)
    rows, columns = (
        torch.cat([torch.arange(fixed), fixed + torch.randperm(types - fixed, generator=generator)])
        for _ in range(2)
    )
    return rows, columns
