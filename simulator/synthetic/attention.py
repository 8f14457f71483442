"""One synthetic layer's attention pattern."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.parts import PairPart, WindowPart
from attnfield.simulator.synthetic.softmax import Tables, fill_tile
from attnfield.theory.backends.cpu.products import RightFactor
from attnfield.theory.backends.cpu.threads import start_pool
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Architecture
from attnfield.theory.core.patterns import Extent, Span


class LayerLogits:
    """A layer's heads, with their tables stacked. The start id's entries are zero."""

    def __init__(self, heads: Sequence[Head], types: int, shape: Architecture, dtype: torch.dtype):
        self.heads, self.shape, self.dtype = heads, shape, dtype
        spare = (0, shape.vocabulary - types)
        has_pairs = any(head.active(PairPart) for head in heads)
        pairs = [np.pad(h.pair_logits(types), spare) if has_pairs else [[0]] for h in heads]
        self.by_type = (
            self._stack(pairs).numpy(),
            self._stack([np.pad(head.start_logits(types), spare) for head in heads]).numpy(),
            self._stack([np.pad(head.match_logits(types), spare) for head in heads]).numpy(),
        )
        maps = [head.content_maps(shape.width) for head in heads]
        self.rank = max(both.shape[2] for both in maps)
        padded = [np.pad(m, ((0, 0), (0, 0), (0, self.rank - m.shape[2]))) for m in maps]
        self.content = self._stack(padded).permute(2, 1, 0, 3).flatten(1)
        self.window_parts = [head.active(WindowPart) for head in heads]
        self._latest = 2, *self._tabulate(2)  # A bad lag part is reported now, not at first use.

    def tables(self, length: int) -> tuple[Tables, bool]:
        """The tables for windows of `length`, and whether they hold exponentials."""
        latest = self._latest
        if latest[0] != length:
            latest = self._latest = length, *self._tabulate(length)
        return latest[1:]

    def _tabulate(self, length: int) -> tuple[Tables, bool]:
        lags = np.arange(length - 1, -1 if self.shape.causal else -length, -1)
        ahead = (0, 2 * length - 1 - len(lags))
        rows = [np.pad(h.lag_logits(lags), ahead, constant_values=-np.inf) for h in self.heads]
        logits = Tables(self._stack(rows).numpy(), *self.by_type)
        tabulated = not self.rank and not any(self.window_parts)
        factors = logits.as_factors(self.shape.causal) if tabulated else None
        return factors or logits, factors is not None

    def _stack(self, tables: list) -> Tensor:
        return torch.from_numpy(np.stack(tables)).to(self.dtype)


@dataclass(frozen=True)
class PlantedPattern:
    """The softmax of a layer's parts on one batch."""

    layer: int
    logits: LayerLogits
    tokens: Tensor
    """[B, T]"""
    inputs: Tensor
    """[B, T, w], after the norm."""
    _orders: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    @property
    def extent(self) -> Extent:
        shape, (windows, length) = self.logits.shape, self.tokens.shape
        return Extent(shape.heads, windows, length, shape.causal)

    def weights(self, span: Span) -> Tensor:
        start_pool()
        shape, tokens = self.logits.shape, self._unsigned_tokens
        tables, factored = self.logits.tables(tokens.shape[1])
        weights, queries = self.inputs.new_empty(span.shape), span.queries
        if (place := (queries.start, queries.stop)) not in self._orders:
            self._orders[place] = _stable_order(tokens[:, queries])
        modes = factored, self._untabulated_logits(span, weights)
        where = queries.start, self._orders[place][span.windows], tokens[span.windows]
        mask = shape.start_token is not None, shape.causal
        if fill_tile(weights.numpy(), *modes, *where, *mask, *(t[span.heads] for t in tables)):
            raise AttnfieldError(
                f"the logits of layer {self.layer} blew up to NaN or infinity in "
                f"{weights.numpy().dtype}: lower the strengths, or turn the norm on"
            )
        follow = self.logits.rank and torch.is_grad_enabled() and self.inputs.requires_grad
        return self._with_gradient(weights, span) if follow else weights

    def _with_gradient(self, weights: Tensor, span: Span) -> Tensor:
        """The same weights, with the slope that the content parts give them."""
        both = (self.inputs[span.windows] @ self.logits.content).unflatten(
            2, (2, -1, self.logits.rank)
        )
        queries, keys = both.permute(2, 3, 0, 1, 4)[:, span.heads]
        logits = queries[:, :, span.queries] @ keys[:, :, : span.keys].mT
        moved = weights * (logits - logits.detach()).exp()
        return moved / moved.sum(-1, keepdim=True)

    @cached_property
    def _unsigned_tokens(self) -> np.ndarray:
        return np.ascontiguousarray(self.tokens.numpy(), dtype=np.uint32)

    @cached_property
    def _queries_and_keys(self) -> tuple[Tensor, RightFactor]:
        heads = len(self.logits.heads)
        both = self.inputs.detach() @ self.logits.content
        queries, keys = both.unflatten(2, (2, heads, -1)).permute(2, 3, 0, 1, 4)
        return queries, RightFactor(keys.mT, heads)

    def _untabulated_logits(self, span: Span, out: Tensor) -> bool:
        """Write the content and window parts to `out`, and say whether there are any."""
        parts = self.logits.window_parts[span.heads]
        if self.logits.rank:
            queries, keys = self._queries_and_keys
            keys.multiply(queries[span.heads, span.windows, span.queries], span, out)
        elif any(parts):
            out.zero_()
        else:
            return False
        for target, own in zip(out.numpy(), parts, strict=True):
            for part in own:
                self._add_part(part, span, target)
        return True

    def _add_part(self, part: WindowPart, span: Span, target: np.ndarray) -> None:
        tokens, inputs = (t[span.windows].detach().numpy() for t in (self.tokens, self.inputs))
        positions = np.arange(span.keys)
        term = np.asarray(part.logits(tokens, inputs, positions[span.queries], positions))
        try:
            target += part.strength * term
        except TypeError, ValueError:
            raise AttnfieldError(
                f"{type(part).__name__}.logits must give numbers that broadcast to "
                f"{list(target.shape)}, not {term.dtype} of shape {list(term.shape)}"
            ) from None


def _stable_order(tokens: np.ndarray) -> np.ndarray:
    """A stable argsort along rows. With the position in the key, the vectorised sort will do."""
    count = tokens.shape[1]
    return (np.sort(tokens * count + np.arange(count, dtype=np.uint32)) % count).astype(np.int64)
