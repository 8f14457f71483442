"""A head: a sum of parts, gathered by kind into the tables that the simulator reads."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.synthetic.parts import (
    Content,
    InductionMatch,
    LagPart,
    PairPart,
    Part,
    StartSink,
    WindowPart,
)
from attnfield.theory.core.arguments import Floats, finite_array, finite_number
from attnfield.theory.core.errors import AttnfieldError

PLANTED_KINDS = (PairPart, LagPart, StartSink)
KINDS = (*PLANTED_KINDS, InductionMatch, Content, WindowPart)


class Head:
    """Attention is the softmax of the parts' sum. With no parts it is uniform.

    Args:
        *parts: the terms of its logits. They are copied.
    """

    def __init__(self, *parts: Part):
        for part in parts:
            if not isinstance(part, KINDS):
                raise AttnfieldError(f"{part!r} must be a PairPart, LagPart or WindowPart")
            finite_number("strength", part.strength)
        self.parts = deepcopy(parts)

    def __repr__(self) -> str:
        return f"Head({', '.join(map(repr, self.parts))})"

    def active(self, kind: type) -> list[Any]:
        """The parts of one kind whose strength is not zero.

        Args:
            kind: a class of part.
        """
        return [part for part in self.parts if isinstance(part, kind) and part.strength != 0]

    @property
    def is_planted(self) -> bool:
        """Whether it has only pair, lag and sink parts, which the context kernel can express."""
        return all(isinstance(part, PLANTED_KINDS) for part in self.active(Part))

    def pair_logits(self, types: int) -> Floats:
        """The sum of the pair parts, [types, types], query by key.

        Args:
            types: how many the language has.
        """
        return self._sum(PairPart, lambda part: part.table(types), (types, types))

    def lag_logits(self, lags: np.ndarray) -> Floats:
        """The sum of the lag parts at each lag.

        Args:
            lags: each is i - j.
        """
        return self._sum(LagPart, lambda part: part.profile(lags), lags.shape)

    def start_logits(self, types: int) -> Floats:
        """The logit of the start token, [types], by the query's type.

        Args:
            types: how many the language has.
        """
        return self._sum(StartSink, lambda part: part.by_query(types), (types,))

    def match_logits(self, types: int) -> Floats:
        """The gain of an induction match, [types], by the query's type.

        Args:
            types: how many the language has.
        """
        return self._sum(InductionMatch, lambda part: part.by_query(types), (types,))

    def content_maps(self, width: int) -> Floats:
        """W_Q and W_K of all content parts side by side, [2, w, ranks].

        Args:
            width: w, of the residual stream.
        """
        maps = [np.zeros((2, width, 0))]
        for part in self.active(Content):
            both = finite_array(type(part).__name__, part.maps(width), (2, width, "rank"))
            maps.append(np.stack([part.strength * both[0], both[1]]))
        return np.concatenate(maps, axis=2)

    def weights(
        self, types: int, context: int, start: bool = True
    ) -> tuple[Floats, Floats, int, Floats | None]:
        """The planted parts as the arguments of `exact_kernel` that follow `transition`.

        Args:
            types: how many the language has.
            context: the window's length.
            start: whether it begins with a start token.
        """
        pair, lag = self.pair_logits(types), self.lag_logits(np.arange(context))
        sink = self.start_logits(types) - lag.max()
        # A query's logits can share any shift, and this one keeps their exponentials finite.
        top = np.maximum(pair.max(1), sink if start else -np.inf)
        on_start = np.exp(sink - top) if start else None
        return np.exp(pair - top[:, None]), np.exp(lag - lag.max()), context, on_start

    def _sum(self, kind: type, term: Callable[[Any], ArrayLike], shape: tuple[int, ...]) -> Floats:
        total = np.zeros(shape)
        for part in self.active(kind):
            table = finite_array(type(part).__name__, term(part), shape)
            with np.errstate(over="ignore", invalid="ignore"):  # The softmax reports it.
                total += part.strength * table
        return total
