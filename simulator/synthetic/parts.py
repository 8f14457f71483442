"""The terms of a head's logits. To add one, subclass the kind that it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.synthetic import sizes
from attnfield.simulator.synthetic.languages import generator
from attnfield.simulator.synthetic.noise import hashed_noise
from attnfield.theory.core.arguments import finite_array, positive_number, whole_number
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.limits import counted


@dataclass(eq=False)
class Part:
    """A term of a head's logits. The query at i has type s, and the key at j has type t.

    Args:
        strength: multiplies the term.
    """

    strength: float = field(default=1.0, kw_only=True)


class PairPart(Part, ABC):
    """A logit that depends on the types of the query and of a text key."""

    @abstractmethod
    def table(self, types: int) -> ArrayLike:
        """The logits, [types, types], query by key.

        Args:
            types: how many the language has.
        """


class LagPart(Part, ABC):
    """A logit that depends on the distance to a text key."""

    @abstractmethod
    def profile(self, lags: np.ndarray) -> ArrayLike:
        """One logit for each lag.

        Args:
            lags: each is i - j. Negative ones look ahead.
        """


class WindowPart(Part, ABC):
    """A logit that may depend on anything in the window. It applies to the start key too."""

    @abstractmethod
    def logits(
        self, tokens: np.ndarray, inputs: np.ndarray, queries: np.ndarray, keys: np.ndarray
    ) -> ArrayLike:
        """Anything that broadcasts to [B, Q, K].

        Args:
            tokens: [B, T].
            inputs: of the heads, [B, T, w].
            queries: [Q], consecutive positions.
            keys: [K], the positions from 0.
        """


class UniformPairs(PairPart):
    """1 for every pair, which moves mass from the start token to the text."""

    def table(self, types: int) -> ArrayLike:
        return np.ones((types, types))


@dataclass(eq=False)
class BlockPairs(PairPart):
    """1 where both types lie in the same block.

    Args:
        blocks: the number of runs of consecutive ids.
    """

    blocks: int = 2

    def table(self, types: int) -> ArrayLike:
        block = np.arange(types) * counted("blocks", self.blocks, sizes.TYPES) // types
        return block[:, None] == block


@dataclass(eq=False)
class LowRankPairs(PairPart):
    """⟨a[s], b[t]⟩ / √rank, with standard normal a and b.

    Args:
        rank: the length of a[s] and b[t].
        seed: draws them. Parts with equal seeds draw equal numbers.
    """

    rank: int = 2
    seed: int = 0

    def table(self, types: int) -> ArrayLike:
        a, b = generator(self.seed).standard_normal(
            (2, types, counted("rank", self.rank, sizes.WIDTH))
        )
        return a @ b.T / np.sqrt(self.rank)


@dataclass(eq=False)
class MatrixPairs(PairPart):
    """Any logit for each pair of types.

    Args:
        matrix: [types, types], at [s, t].
    """

    matrix: ArrayLike

    def table(self, types: int) -> ArrayLike:
        return finite_array("matrix", self.matrix, (types, types))


@dataclass(eq=False)
class LagDecay(LagPart):
    """-|i - j| / scale.

    Args:
        scale: the distance over which the logit falls by 1.
    """

    scale: float = 8.0

    def profile(self, lags: np.ndarray) -> ArrayLike:
        return -np.abs(lags) / positive_number("scale", self.scale)


@dataclass(eq=False)
class LagPeak(LagPart):
    """1 at one lag. The default makes a previous-token head.

    Args:
        lag: i - j.
    """

    lag: int = 1

    def profile(self, lags: np.ndarray) -> ArrayLike:
        return lags == self.lag


@dataclass(eq=False)
class LagProfile(LagPart):
    """Any logit for each distance.

    Args:
        by_lag: at |i - j|. The last entry serves for every lag beyond.
    """

    by_lag: ArrayLike

    def profile(self, lags: np.ndarray) -> ArrayLike:
        return finite_array("by_lag", self.by_lag, ("lags",)).take(np.abs(lags), mode="clip")


@dataclass(eq=False)
class StartSink(Part):
    """A logit on the start token.

    Args:
        by_type: [types], at s. By default, 1 for every query.
    """

    by_type: ArrayLike | None = None

    def by_query(self, types: int) -> ArrayLike:
        """The logit for each type of query, [types].

        Args:
            types: how many the language has.
        """
        if self.by_type is None:
            return np.ones(types)
        return finite_array("by_type", self.by_type, (types,))


@dataclass(eq=False)
class InductionMatch(Part):
    """1 on a key that follows another occurrence of the query's type, if that is a trigger.

    Args:
        triggers: their ids. By default every type is one.
    """

    triggers: Sequence[int] | None = None

    def by_query(self, types: int) -> ArrayLike:
        """Whether each type is a trigger, [types].

        Args:
            types: how many the language has.
        """
        if self.triggers is None:
            return np.ones(types)
        if not np.isin(finite_array("triggers", self.triggers, ("n",)), np.arange(types)).all():
            raise AttnfieldError(f"triggers must be ids from 0 to {types - 1}")
        return np.isin(np.arange(types), self.triggers)


@dataclass(eq=False)
class Content(Part):
    """⟨x_i·W_Q, x_j·W_K⟩ / √rank on the head's input x, with Gaussian maps of variance 1/w.

    Args:
        rank: the length of a query and a key.
        seed: draws the maps. Parts with equal seeds draw equal numbers.
    """

    rank: int = 8
    seed: int = 0

    def maps(self, width: int) -> ArrayLike:
        """W_Q and W_K, [2, w, rank], with the scale folded in.

        Args:
            width: w, of the residual stream.
        """
        maps = generator(self.seed).standard_normal(
            (2, width, counted("rank", self.rank, sizes.WIDTH))
        )
        return maps / (width**0.5 * self.rank**0.25)


@dataclass(eq=False)
class Noise(WindowPart):
    """Nearly normal, of variance 1, and fixed by the seed, the positions and the tokens so far.

    Args:
        seed: of the hash. Parts with equal seeds give equal noise.
    """

    seed: int = 0

    def logits(
        self, tokens: np.ndarray, inputs: np.ndarray, queries: np.ndarray, keys: np.ndarray
    ) -> ArrayLike:
        seed = whole_number("seed", self.seed, low=0) % 2**63
        return hashed_noise(seed, tokens, queries[0], queries[-1] + 1, len(keys))
