"""The one attention function, which transformers calls in place of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from attnfield.simulator.fast_softmax import causal_softmax
from attnfield.theory import backend
from attnfield.theory.model import Attend, own_output
from attnfield.theory.products import RightFactor, mix, needs_gradient
from attnfield.theory.tiles import Tile, spans, visible

IMPLEMENTATION = "attnfield"


@dataclass(frozen=True)
class SoftmaxAttention:
    """Causal softmax(cap(scale · q·kᵀ)), computed in float32 or wider whatever the model's type.

    It takes no padding mask: real tokens come first in a window, so none of them sees a pad.
    """

    queries: Tensor
    """[H, B, T, d], after rotary embedding and QK-norm."""
    keys: Tensor
    """[Hv, B, T, d]"""
    raw_values: Tensor
    scale: float
    softcap: float | None
    sliding_window: int | None

    @cached_property
    def values(self) -> Tensor:
        return self.raw_values.to(torch.promote_types(self.raw_values.dtype, torch.float32))

    @property
    def _traced(self) -> bool:
        return needs_gradient(self.queries, self.keys)

    def tiles(self) -> Iterator[Tile]:
        heads, windows, length, _ = self.queries.shape
        device, precision = self.queries.device, self.values.dtype
        queries, traced = self.queries.to(precision), self._traced
        keys = RightFactor(self.keys.to(precision).mT, heads, self.scale, traced=traced)
        reach = self.sliding_window or length
        masks: dict[int, Tensor] = {}
        for span in spans(heads, windows, length, True, device):
            logits = queries.new_empty(span.shape)
            keys.multiply(queries[span.heads, span.windows, span.queries], span, logits)
            logits = self._capped(logits)
            if backend.uses_numba(device) and not traced:
                causal_softmax(logits.numpy(), span.queries.start, reach)
                yield Tile(span, logits)
                continue
            # Without a sliding window, only the square on the diagonal hides any key.
            first = 0 if reach < length else span.queries.start
            if (size := span.keys - first) not in masks:
                allowed = visible(span.lags(device)[:, first:], True, self.sliding_window)
                masks[size] = allowed.to(precision).log()
            logits[..., first:].add_(masks[size])
            yield Tile(span, torch.softmax(logits, -1, out=None if traced else logits))

    def output(self, values: Tensor | None = None) -> Tensor:
        heads, _, length, _ = self.queries.shape
        plain = self.softcap is None and (self.sliding_window or length) >= length
        values = self.values if values is None else values
        if plain and not backend.uses_numba(values.device):
            q, k, v = (x.transpose(0, 1) for x in (self.queries, self.keys, values.to(self.keys)))
            outputs = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=self.scale, enable_gqa=len(values) < heads
            )
            return outputs.transpose(0, 1).to(values.dtype)
        return mix(self.tiles(), values, heads, traced=self._traced)

    def after(self, earlier: "SoftmaxAttention", positions: Tensor) -> Tensor:
        """Outputs if each query stood alone at `positions` [B, T] in `earlier`'s windows."""
        precision, groups = self.values.dtype, len(self.keys)
        queries = (self.scale * self.queries.to(precision)).unflatten(0, (groups, -1))
        on_earlier = queries @ earlier.keys.to(precision).mT[:, None]
        on_itself = torch.linalg.vecdot(queries, self.keys.to(precision)[:, None])
        lags = positions[..., None] - torch.arange(on_earlier.shape[-1], device=positions.device)
        hidden = (lags == 0) | ~visible(lags, True, self.sliding_window)
        logits = self._capped(on_earlier).masked_fill_(hidden, -torch.inf)
        weights = torch.cat([logits, self._capped(on_itself)[..., None]], -1).softmax(-1)
        outputs = weights[..., :-1] @ earlier.values[:, None]
        return outputs.addcmul_(weights[..., -1:], self.values[:, None]).flatten(0, 1)

    def _capped(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else (logits / self.softcap).tanh_() * self.softcap


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    attend: Attend = own_output,
    **_: Any,
) -> tuple[Tensor, None]:
    """`attend` arrives as a keyword argument of the block, so there is no global state."""
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    by_head = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    outputs = attend(SoftmaxAttention(*by_head, scale, softcap, sliding_window))
    return outputs.permute(1, 2, 0, 3).to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, attention_function)
