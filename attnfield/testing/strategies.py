"""Hypothesis strategies for languages, heads, models and their windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Head, Language, Part, SyntheticModel
from attnfield.theory.core.model import Model

TYPES = st.integers(2, 40)
_SEEDS = st.integers(0, 2**16)
_STRENGTHS = st.floats(-2, 2, allow_subnormal=False)

type Count = int | st.SearchStrategy[int]


def _counts(count: Count) -> st.SearchStrategy[int]:
    return st.just(count) if isinstance(count, int) else count


def languages(types: Count = TYPES) -> st.SearchStrategy[Language]:
    """Zipf, Markov, topic, repeated and induction languages.

    Args:
        types: how many, at least 2, or a strategy for that.
    """

    def of(count: int) -> st.SearchStrategy[Language]:
        size = st.just(count)
        return st.one_of(
            st.builds(synthetic.Zipf, size, st.floats(0, 1.5)),
            st.builds(synthetic.Markov.random, size, _SEEDS, st.floats(0.3, 3)),
            st.builds(synthetic.Topics, size, st.integers(1, 4), st.floats(0.3, 3), _SEEDS),
            st.builds(synthetic.Repeated, size, st.integers(1, count)),
            st.builds(synthetic.Induction, size, st.just(1 + count // 8), _SEEDS),
        )

    return _counts(types).flatmap(of)


def parts(planted: bool = False) -> st.SearchStrategy[Part]:
    """The library's parts, at strengths from -2 to 2. They suit any number of types.

    Args:
        planted: only pair, lag and sink parts, which the context kernel can express.
    """
    kinds: dict[type[Part], dict[str, st.SearchStrategy[Any]]] = {
        synthetic.LowRankPairs: {"rank": st.integers(1, 3), "seed": _SEEDS},
        synthetic.BlockPairs: {"blocks": st.integers(1, 3)},
        synthetic.LagDecay: {"scale": st.floats(8, 32)},
        synthetic.LagPeak: {"lag": st.integers(-1, 3)},
        synthetic.StartSink: {},
    }
    if not planted:
        kinds |= {
            synthetic.InductionMatch: {},
            synthetic.Content: {"rank": st.integers(1, 4), "seed": _SEEDS},
            synthetic.Noise: {"seed": _SEEDS},
        }
    return st.one_of(*(st.builds(k, strength=_STRENGTHS, **named) for k, named in kinds.items()))


def heads(part: st.SearchStrategy[Part] | None = None) -> st.SearchStrategy[Head]:
    """Heads of up to four parts.

    Args:
        part: by default `parts()`. Give `parts() | st.builds(YourPart)` to test your own.
    """
    return st.lists(parts() if part is None else part, max_size=4).map(lambda some: Head(*some))


@st.composite
def models(
    draw: st.DrawFn,
    types: Count = TYPES,
    head: st.SearchStrategy[Head] | None = None,
    dtypes: Sequence[str] = ("float64", "float32"),
    **options: Any,
) -> SyntheticModel:
    """Synthetic models of one or two layers, with one to three heads.

    Args:
        types: how many, or a strategy for that.
        head: by default `heads()`.
        dtypes: the precisions to choose from.
        options: of `SyntheticModel`, to hold fixed. The others are drawn.
    """
    drawn = {
        "layers": st.integers(1, 2),
        "causal": st.booleans(),
        "start": st.booleans(),
        "norm": st.booleans(),
        "mlp": st.sampled_from([0.0, 0.5]),
        "positional": st.sampled_from([0.0, 1.0]),
        "dtype": st.sampled_from(dtypes),
        "seed": _SEEDS,
    }
    listed = draw(st.lists(heads() if head is None else head, min_size=1, max_size=3))
    chosen: dict[str, Any] = draw(st.fixed_dictionaries(drawn))
    return SyntheticModel(draw(_counts(types)), listed, **chosen | options)


@st.composite
def windows_for(
    draw: st.DrawFn,
    model: Model,
    lengths: Sequence[int] = (3, 9, 70),
    counts: tuple[int, int] = (2, 7),
    types: int = 40,
) -> np.ndarray:
    """Windows of some language, [count, length], with the model's start token if it has one.

    Args:
        model: a synthetic model, or the `Decoder` of a pretrained one.
        lengths: to choose from, the start token included.
        counts: the fewest and the most windows.
        types: the most ids to use.
    """
    shape = model.architecture
    language = draw(languages(min(types, getattr(model, "types", shape.vocabulary))))
    count, length = draw(st.integers(*counts)), draw(st.sampled_from(lengths))
    windows = language.sample(count, length, draw(_SEEDS), shape.start_token is not None)
    if shape.start_token is not None:
        windows[:, 0] = shape.start_token
    return windows


@st.composite
def cases(
    draw: st.DrawFn, model: st.SearchStrategy[Model] | None = None, **sizes: Any
) -> tuple[Model, np.ndarray]:
    """A model and windows for it: the leading arguments of each assertion.

    Args:
        model: by default `models()`.
        sizes: as for `windows_for`.
    """
    chosen = draw(models() if model is None else model)
    return chosen, draw(windows_for(chosen, **sizes))


def fit_settings() -> st.SearchStrategy[dict[str, Any]]:
    """The estimator's choices, as keywords for the assertions."""
    return st.fixed_dictionaries(
        {
            "classes": st.sampled_from([None, 2, 4]),
            "rounds": st.integers(1, 3),
            "shrinkage": st.sampled_from([0.0, 0.05]),
            "context_kernel": st.sampled_from(["max-entropy", "pair-mean"]),
        }
    )
