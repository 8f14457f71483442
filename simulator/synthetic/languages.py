"""Random languages over the types 0 to types - 1."""

from abc import ABC, abstractmethod

import numba
import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.synthetic import sizes
from attnfield.theory.closed_forms.finite_kernel import stationary_distribution
from attnfield.theory.core.arguments import (
    Floats,
    finite_number,
    positive_number,
    probabilities,
    whole_number,
)
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.limits import counted


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, low=0))


class Language(ABC):
    """A source of independent windows. A subclass sets `types` and defines `text`."""

    types: int

    def sample(self, windows: int, context: int, seed: int = 0, start: bool = True) -> np.ndarray:
        """Token ids, int64 [windows, context].

        Args:
            windows: how many.
            context: their length.
            seed: draws them.
            start: whether column 0 holds the start token, whose id is `types`.
        """
        first = int(start)
        shape = whole_number("windows", windows), whole_number("context", context, low=first + 1)
        sizes.require_size("context", context, most=sizes.CONTEXT)
        sizes.require_size("windows × context", *shape)
        tokens = np.full(shape, self.types, dtype=np.int64)
        tokens[:, first:] = self.text(windows, context - first, generator(seed))
        return tokens

    @abstractmethod
    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        """Token ids [windows, length], with no start token.

        Args:
            windows: how many.
            length: of each.
            random: to draw them with.
        """


class Zipf(Language):
    """Independent tokens with `frequencies` p[t] ∝ (t + 1)^-exponent.

    Args:
        types: how many. Their ids are 0 to types - 1.
        exponent: 0 makes them uniform.
    """

    def __init__(self, types: int, exponent: float = 1.0):
        self.types = counted("types", types, sizes.TYPES)
        weights = np.arange(1.0, types + 1) ** -finite_number("exponent", exponent, low=0)
        self.frequencies = weights / weights.sum()

    @property
    def transition(self) -> Floats:
        """[types, types], with `frequencies` in every row."""
        sizes.require_size("types × types", self.types, self.types)
        return np.tile(self.frequencies, (self.types, 1))

    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        return random.choice(self.types, (windows, length), p=self.frequencies)


class Markov(Language):
    """The stationary chain with P(next = t | this = s) = transition[s, t].

    Args:
        transition: [V, V], row-stochastic and irreducible.
    """

    def __init__(self, transition: ArrayLike):
        self.transition = probabilities("transition", transition, ("V", "V"))
        self.types = len(self.transition)
        self.frequencies = stationary_distribution(self.transition)
        """Of the types, [V]."""

    @classmethod
    def random(cls, types: int, seed: int = 0, concentration: float = 1.0) -> Markov:
        """A chain whose rows come from a symmetric Dirichlet.

        Args:
            types: how many. Their ids are 0 to types - 1.
            seed: draws the rows.
            concentration: a low one makes them peaked.
        """
        return cls(_dirichlet_rows(types, types, concentration, seed))

    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        return _chain(self, np.full((windows, 1), -1), np.zeros(self.types, int), length, random)


class Topics(Language):
    """Each window picks a row of `frequencies` [topics, types] and draws its tokens from it.

    Args:
        types: how many. Their ids are 0 to types - 1.
        topics: the number of rows.
        concentration: of the Dirichlet that they come from. A low one makes them peaked.
        seed: draws them.
    """

    def __init__(self, types: int, topics: int = 4, concentration: float = 0.3, seed: int = 0):
        self.frequencies = _dirichlet_rows(topics, types, concentration, seed, "topics")
        self.types = types

    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        topic = random.integers(len(self.frequencies), size=windows)
        tokens = np.empty((windows, length), dtype=np.int64)
        for index, row in enumerate(self.frequencies):
            chosen = topic == index
            tokens[chosen] = random.choice(self.types, (chosen.sum(), length), p=row)
        return tokens


class Repeated(Language):
    """Each window draws some distinct types and repeats them in order.

    Args:
        types: how many. Their ids are 0 to types - 1.
        period: how many a window draws. By default, all.
    """

    def __init__(self, types: int, period: int | None = None):
        self.types = counted("types", types, sizes.TYPES)
        self.period = types if period is None else whole_number("period", period)
        if self.period > types:
            raise AttnfieldError(f"period must be at most types, {types}, not {period}")

    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        sizes.require_size("windows × types", windows, self.types)
        orders = random.permuted(np.tile(np.arange(self.types), (windows, 1)), axis=1)
        return orders[:, np.arange(length) % self.period]


class Induction(Language):
    """Bigrams, except that each trigger's successor is drawn once for a whole window.

    Any other type is followed by a trigger with probability `trigger_rate`, so that every seed's
    language rewards induction alike. A trigger's successor is uniform over the other types, and
    `transition` holds that average in its row.

    Args:
        types: how many. Their ids are 0 to types - 1.
        triggers: how many of the most frequent types are triggers.
        seed: draws the bigrams.
        trigger_rate: between 0 and 1.
    """

    def __init__(
        self, types: int = 32, triggers: int = 4, seed: int = 0, trigger_rate: float = 0.25
    ):
        base = Markov.random(types, seed, concentration=0.3)
        if whole_number("triggers", triggers) >= types:
            raise AttnfieldError(f"triggers must be fewer than types, {types}, not {triggers}")
        self.types = types
        self.triggers = np.sort(np.argsort(-base.frequencies)[:triggers])
        self._others = np.setdiff1d(np.arange(types), self.triggers)
        if not 0 < positive_number("trigger_rate", trigger_rate) < 1:
            raise AttnfieldError(f"trigger_rate must be below 1, not {trigger_rate}")
        for group, share in ((self.triggers, trigger_rate), (self._others, 1 - trigger_rate)):
            base.transition[:, group] *= share / base.transition[:, group].sum(1, keepdims=True)
        base.transition[self.triggers] = np.isin(range(types), self._others) / len(self._others)
        self._bigrams = Markov(base.transition)
        self.transition = self._bigrams.transition

    def text(self, windows: int, length: int, random: np.random.Generator) -> np.ndarray:
        successors = random.choice(self._others, (windows, 1 + len(self.triggers)))
        successors[:, 0] = -1
        column = np.zeros(self.types, int)
        column[self.triggers] = 1 + np.arange(len(self.triggers))
        return _chain(self._bigrams, successors, column, length, random)


def _dirichlet_rows(
    rows: int, types: int, concentration: float, seed: int, name: str = "types"
) -> Floats:
    alphas = np.full(
        counted("types", types, sizes.TYPES), positive_number("concentration", concentration)
    )
    sizes.require_size(f"{name} × types", whole_number(name, rows), types)
    # The floor keeps every type reachable when a peaked row underflows.
    return np.maximum(generator(seed).dirichlet(alphas, rows), 1e-15)


def _chain(
    bigrams: Markov,
    successors: np.ndarray,
    column: np.ndarray,
    length: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Type s is followed by successors[window, column[s]], or by a bigram draw where that is -1."""
    cumulative = np.vstack([bigrams.transition, bigrams.frequencies]).cumsum(1)
    uniforms = random.random((len(successors), length))
    return _walk(cumulative / cumulative[:, -1:], successors, column, uniforms)


@numba.njit(cache=True)
def _walk(
    cumulative: np.ndarray, successors: np.ndarray, column: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """The last row of `cumulative` is the first token's distribution."""
    tokens = np.empty(uniforms.shape, np.int64)
    windows, length = uniforms.shape
    for b in range(windows):
        state, forced = len(cumulative) - 1, -1
        for i in range(length):
            if forced >= 0:
                state = forced
            else:
                state = int(np.searchsorted(cumulative[state], uniforms[b, i], side="right"))
            tokens[b, i], forced = state, successors[b, column[state]]
    return tokens
