"""One synthetic layer's attention, as tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.parts import PairPart, WindowPart
from attnfield.simulator.synthetic.softmax import fill_tile
from attnfield.theory import backend
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.model import Architecture
from attnfield.theory.tiles import RightFactor, Span, Tile, mix, spans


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
        self._offsets: dict[int, np.ndarray] = {}
        self.offsets(2)  # A bad lag part is reported now, not at first use.

    def offsets(self, length: int) -> np.ndarray:
        """The lag logits, [H, 2T - 1], at index j - i + T - 1."""
        if length not in self._offsets:
            lags = np.arange(length - 1, -1 if self.shape.causal else -length, -1)
            ahead = (0, 2 * length - 1 - len(lags))
            rows = [np.pad(head.lag_logits(lags), ahead) for head in self.heads]
            self._offsets[length] = self._stack(rows).numpy()
        return self._offsets[length]

    def _stack(self, tables: list) -> Tensor:
        return torch.from_numpy(np.stack(tables)).to(self.dtype)


@dataclass(frozen=True)
class SyntheticAttention:
    layer: int
    logits: LayerLogits
    tokens: Tensor
    """[B, T]"""
    inputs: Tensor
    """[B, T, w], after the norm."""
    value_maps: Tensor
    """[w, H·d]"""

    @cached_property
    def values(self) -> Tensor:
        values = self.inputs @ self.value_maps
        return values.unflatten(2, (self.logits.shape.heads, -1)).permute(2, 0, 1, 3)

    def output(self, values: Tensor | None = None) -> Tensor:
        return mix(self.tiles(), self.values if values is None else values, len(self.logits.heads))

    def tiles(self) -> Iterator[Tile]:
        logits, shape = self.logits, self.logits.shape
        windows, length = self.tokens.shape
        tokens = np.ascontiguousarray(self.tokens.numpy(), dtype=np.uint32)
        tables = logits.offsets(length), *logits.by_type
        mask = shape.start_token is not None, shape.causal
        backend.threads()
        for span in spans(shape.heads, windows, length, shape.causal, self.tokens.device):
            weights = self.inputs.new_empty(span.shape)
            filled = self._untabulated_logits(span, weights)
            where = span.queries.start, tokens[span.windows], *mask
            if fill_tile(weights.numpy(), filled, *where, *(t[span.heads] for t in tables)):
                raise AttnfieldError(
                    f"the logits of layer {self.layer} blew up to NaN or infinity in "
                    f"{weights.numpy().dtype}: lower the strengths, or turn the norm on"
                )
            yield Tile(span, weights)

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
        except (TypeError, ValueError):
            raise AttnfieldError(
                f"{type(part).__name__}.logits must give numbers that broadcast to "
                f"{list(target.shape)}, not {term.dtype} of shape {list(term.shape)}"
            ) from None
