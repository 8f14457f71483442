"""The one attention function, which transformers calls in place of its own."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from attnfield.theory.backends import Backend
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attend, Attention
from attnfield.theory.core.patterns import Extent, Pattern, Span, for_heads, visible, widened
from attnfield.theory.core.softmax import Softmax
from attnfield.theory.core.variables import setting

IMPLEMENTATION = "attnfield"
BIDIRECTIONAL = "attends in both directions, and the method describes only causal decoders"


class Route(NamedTuple):
    """Where one block's attention goes."""

    attend: Attend
    backend: Backend
    sliding_window: int | None = None
    """The window in the layer's mask, 0 for none, or None to trust the attention's keyword."""


_route: ContextVar[Route] = ContextVar("route")


def routed(route: Route) -> AbstractContextManager[None]:
    """Inside, on this thread, a module whose config names `IMPLEMENTATION` follows `route`.

    It cannot travel as a keyword, which some blocks and most patches do not pass on.
    """
    return setting(_route, route)


@dataclass(frozen=True)
class Biased:
    """A softmax whose mask holds more than causality and a window: ALiBi, or a hook's knockout."""

    softmax: Softmax
    bias: Tensor
    """[H, B, T, T], added to the capped logits."""

    @property
    def extent(self) -> Extent:
        return self.softmax.extent

    def weights(self, span: Span) -> Tensor:
        plain = self.softmax
        queries = widened(plain.queries[span.heads, span.windows, span.queries])
        keys = for_heads(plain.keys[:, span.windows, : span.keys], len(plain.queries))[span.heads]
        bias = self.bias[span.heads, span.windows, span.queries, : span.keys]
        logits = plain.capped(plain.scale * queries @ widened(keys).mT) + bias
        future = span.lags(logits.device) < 0
        return plain.normalised(logits.masked_fill(future, -torch.inf), span.heads)


def softmax_in(pattern: Pattern) -> Softmax:
    """The queries and keys of a pattern that `attention_function` made."""
    return pattern.softmax if isinstance(pattern, Biased) else cast(Softmax, pattern)


def softmax_of(
    query: Tensor,
    key: Tensor,
    window: int | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> Softmax:
    """The pattern that an attention function of transformers is asked for.

    Args:
        query: [B, H, T, d]
        key: [B, Hv, T, d]
        window: The layer's entry in `Architecture.sliding_windows`.
        scaling: The factor of q·k, by default d^(-1/2).
        softcap: The bound that a tanh puts on the logits.
        s_aux: [H], the logits of the sinks.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return Softmax(query.transpose(0, 1), key.transpose(0, 1), scale, softcap, window, s_aux)


def _under_mask(softmax: Softmax, mask: Tensor) -> Pattern:
    """`mask` is [B or 1, H or 1, T, T], of bool or to be added. This waits for the device."""
    heads, windows, length, _ = softmax.extent
    lowest = torch.finfo(softmax.queries.dtype).min / 2
    bias = widened(mask[..., :length]) if mask.is_floating_point() else (~mask.bool()) * lowest
    lags = Span(slice(0), slice(0), slice(0, length), length).lags(mask.device)
    hidden = bias <= lowest / 2
    if torch.where(visible(lags, True, softmax.sliding_window), bias == 0, hidden).all():
        return softmax
    if (~hidden & (lags < 0)).any():
        raise AttnfieldError(f"it {BIDIRECTIONAL}")
    return Biased(softmax, bias.expand(windows, heads, length, length).transpose(0, 1))


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    route = _route.get()
    if key.shape[2] != query.shape[2]:
        raise AttnfieldError("the model attends to keys that are not the window's own tokens")
    window = options.get("sliding_window") if route.sliding_window is None else route.sliding_window
    with torch.autocast(query.device.type, enabled=False):
        pattern: Any = softmax_of(query, key, window or None, **options)
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 4:
            pattern = _under_mask(pattern, attention_mask)
        elif options.get("is_causal", getattr(module, "is_causal", True)) is False:
            raise AttnfieldError(f"it {BIDIRECTIONAL}")
        outputs = route.attend(Attention(pattern, value.transpose(0, 1), route.backend))
    return outputs.permute(1, 2, 0, 3).to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, attention_function)
