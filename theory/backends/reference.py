"""The backend in plain torch. It runs anywhere, and defines what the others must give."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from attnfield.theory.backends.accumulator import Accumulator
from attnfield.theory.core.patterns import Pattern, Span, for_heads, pieces, widened
from attnfield.theory.core.softmax import Softmax
from attnfield.theory.core.type_means import TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels

type Pieces = Iterable[tuple[Span, Tensor]]

_CPU_BATCH_TOKENS = 2048
"""On the CPU, an activation of more than 32 MiB is mapped afresh at every use."""
_GPU_BATCH_NUMBERS = 1 << 25


class ReferenceBackend:
    """Writes the weights out piece by piece. The faster backends replace what they can."""

    name = "reference"

    def __init__(self, device: torch.device):
        self.device = device

    def batch_tokens(self, width: int) -> int:
        if self.device.type == "cpu":
            return _CPU_BATCH_TOKENS
        return min(1 << 16, max(1 << 13, _GPU_BATCH_NUMBERS // width))

    def accumulator(
        self, heads: int, rows: int, classes: int, context: int, device: torch.device
    ) -> Accumulator:
        return Accumulator(heads, rows, classes, context, device, self._group_size(heads))

    def attend(self, pattern: Pattern, values: Tensor) -> Tensor:
        heads = pattern.extent.heads
        if isinstance(pattern, Softmax) and _is_plain(pattern, values):
            parts = pattern.queries, pattern.keys, values
            q, k, v = (for_heads(widened(part), heads).transpose(0, 1) for part in parts)
            outputs = scaled_dot_product_attention(q, k, v, is_causal=True, scale=pattern.scale)
            return outputs.transpose(0, 1)
        return _mix(pieces(pattern), values, heads)

    def attend_and_accumulate(
        self, pattern: Pattern, values: Tensor, labels: Labels, into: Accumulator
    ) -> Tensor:
        return _mix(_adding(pattern, labels, into), values, into.heads)

    def accumulate(
        self, pattern: Pattern, labels: Labels, into: Accumulator, by_key: bool = True
    ) -> None:
        for _ in _adding(pattern, labels, into):
            pass

    def add_means(self, means: TypeMeans, vectors: Tensor, groups: TypeGroups) -> None:
        vectors = vectors.to(means.table.dtype).reshape(-1, means.table.shape[1])
        offsets = groups.offsets[: len(means.table) + 1]
        sums = embedding_bag(groups.order, vectors, offsets, mode="sum")[:-1]
        wide = min(len(means.wide), len(sums))
        for table, rows in ((means.wide, slice(0, wide)), (means.table, slice(wide, len(sums)))):
            missing = sums[rows] - groups.sizes[rows, None] * table[rows]
            table[rows] += missing / groups.totals[rows, None].clamp_min(1)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def _group_size(self, heads: int) -> int:
        """How many heads lie side by side in an accumulator's class table."""
        return heads


def needs_gradient(*sources: object) -> bool:
    """Whether autograd follows any of some tensors, or of the tensors that a pattern holds."""
    if not torch.is_grad_enabled():
        return False
    parts = (p for s in sources for p in ([s] if isinstance(s, Tensor) else vars(s).values()))
    return any(isinstance(part, Tensor) and part.requires_grad for part in parts)


def new_outputs(values: Tensor, heads: int, dtype: torch.dtype | None = None) -> Tensor:
    """[H, B, T, d], stored by position, as the output projection reads it."""
    _, windows, length, size = values.shape
    return values.new_empty(windows, length, heads, size, dtype=dtype).permute(2, 0, 1, 3)


def _is_plain(pattern: Softmax, values: Tensor) -> bool:
    return (
        pattern.softcap is None
        and pattern.sinks is None
        and pattern.reach == pattern.extent.length
        and pattern.keys.shape[-1] == values.shape[-1]
    )


def _mix(weights: Pieces, values: Tensor, heads: int) -> Tensor:
    values = for_heads(widened(values), heads)
    outputs = new_outputs(values, heads)
    for span, piece in weights:
        outputs[:, span.windows, span.queries] = piece @ values[:, span.windows, : span.keys]
    return outputs


def _adding(pattern: Pattern, labels: Labels, into: Accumulator) -> Iterator[tuple[Span, Tensor]]:
    for span, weights in pieces(pattern):
        real = labels.real[span.windows, span.queries, None]
        _add(span, weights.double().where(real, 0), labels, into)
        yield span, weights


def _add(span: Span, weights: Tensor, labels: Labels, into: Accumulator) -> None:
    rows, classes = labels.rows[span.windows], labels.classes[span.windows]
    query_rows = rows[:, span.queries].flatten()

    own = weights.diagonal(span.queries.start, 2, 3)
    into.own.index_add_(1, query_rows, own.flatten(1))
    own.zero_()
    if labels.has_start:
        start = weights[..., 0]
        into.start.index_add_(1, query_rows, start.flatten(1))
        into.start_by_position[:, span.queries] += start.sum(1)
        start.zero_()

    pairs = classes[:, span.queries, None] * into.classes + classes[:, None, : span.keys]
    offsets = into.offset.shape[1] // 2 - span.lags(weights.device)
    for table, group in zip(into.groups, weights.split(into.group), strict=True):
        table.flatten(0, 1).index_add_(0, pairs.flatten(), group.flatten(1).T)
    into.offset.index_add_(1, offsets.flatten(), weights.sum(1).flatten(1))
    into.received.index_add_(1, rows[:, : span.keys].flatten(), weights.sum(2).flatten(1))
    alike = rows[:, span.queries, None] == rows[:, None, : span.keys]
    into.copies.index_add_(1, query_rows, (weights * alike).sum(3).flatten(1))
