"""The kernel closed forms' counterparts: the same leading arguments, through the estimator."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from attnfield.simulator.synthetic import measure
from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.languages import Language, Markov, Zipf
from attnfield.simulator.synthetic.measure import Estimate
from attnfield.simulator.synthetic.model import SyntheticModel
from attnfield.simulator.synthetic.parts import InductionMatch, LagProfile, MatrixPairs, StartSink
from attnfield.simulator.synthetic.replay import Replay
from attnfield.theory.analysis.deviation import deviations
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.core.arguments import (
    Floats,
    finite_array,
    probabilities,
    whole_number,
)
from attnfield.theory.core.errors import AttnfieldError

_LOG_ZERO = -1e4


def simulate_kernel(
    transition: ArrayLike,
    pair_weights: ArrayLike,
    lag_weights: ArrayLike,
    context: int,
    start_weight: ArrayLike | None = None,
    *,
    windows: int = 16384,
    shards: int = measure.SHARDS,
    seed: int = 0,
) -> Estimate:
    """`exact_kernel`, [V, V]. Its standard error is `kernel_standard_error` over `shards` fits.

    Args:
        transition: [V, V], of the Markov language.
        pair_weights: [V, V], query type by key type.
        lag_weights: one for each text position, from lag 0.
        context: the window's length, with the start token if there is one.
        start_weight: a number or [V]. None means that windows have no start token.
        windows: how many to draw.
        shards: equal parts of them, each fitted alone.
        seed: draws the windows.
    """
    language = Markov(transition)
    model = _planted_model(language, pair_weights, lag_weights, start_weight)
    tokens = language.sample(windows, context, seed, start=start_weight is not None)
    return _first_kernel(model, tokens, shards)


def simulate_kernel_errors(
    transition: ArrayLike,
    pair_weights: ArrayLike,
    lag_weights: ArrayLike,
    context: int,
    start_weight: ArrayLike | None = None,
    *,
    truth: ArrayLike,
    windows: int,
    repeats: int = 16,
    seed: int = 0,
) -> Floats:
    """K̂ - `truth` in independent fits, [repeats, V, V]: what `kernel_standard_error` predicts.

    Args:
        transition: [V, V], of the Markov language.
        pair_weights: [V, V], query type by key type.
        lag_weights: one for each text position, from lag 0.
        context: the window's length, with the start token if there is one.
        start_weight: a number or [V]. None means that windows have no start token.
        truth: K, [V, V], such as `exact_kernel` gives.
        windows: in each fit.
        repeats: the number of fits.
        seed: draws the windows.
    """
    language = Markov(transition)
    model = _planted_model(language, pair_weights, lag_weights, start_weight)
    tokens = language.sample(windows * repeats, context, seed, start=start_weight is not None)
    fields = (measure.fit(model, some, rounds=1) for some in np.split(tokens, repeats))
    return np.array([measure.kernel_matrix(f, language.types) for f in fields]) - np.asarray(truth)


def simulate_long_context_kernel(
    frequencies: ArrayLike,
    pair_weights: ArrayLike,
    *,
    keys: int = 256,
    windows: int = 256,
    seed: int = 0,
) -> Estimate:
    """`long_context_kernel`, [V, V], from a head with no mask.

    Args:
        frequencies: p, [V].
        pair_weights: w, [V, V], query type by key type.
        keys: of every query: the window's length.
        windows: how many to draw.
        seed: draws the windows.
    """
    language, model = _unmasked(frequencies, pair_weights)
    return _first_kernel(model, language.sample(windows, keys, seed, start=False))


def simulate_fluctuation_variance(
    frequencies: ArrayLike,
    pair_weights: ArrayLike,
    values: ArrayLike,
    keys: ArrayLike,
    *,
    windows: int = 2048,
    seed: int = 0,
) -> Estimate:
    """`fluctuation_variance`, [*keys.shape, V]: the mean of ‖output - K @ v̄‖² with no mask.

    Args:
        frequencies: p, [V].
        pair_weights: w, [V, V], query type by key type.
        values: v, [V, d], by type.
        keys: their number m, or an array of numbers.
        windows: to draw for each number of keys.
        seed: draws the windows.
    """
    language, model = _unmasked(frequencies, pair_weights, values)
    found = []
    for index, length in enumerate(np.ravel(keys)):
        tokens = language.sample(windows, length, seed * np.size(keys) + index, start=False)
        field = measure.fit(model, tokens, rounds=1)
        gaps = [
            model.block(0, model.embed(e.tokens), e.tokens)
            - model.embed(e.tokens)
            - e.corpus_outputs(0)[0]
            for e in measure.expectations(model, field, tokens)
        ]
        one_hot = np.eye(language.types)[tokens]
        sums = one_hot.mT @ torch.cat(gaps).square().sum(2, keepdim=True).numpy()
        found.append(measure.ratio_estimate(sums, one_hot.sum(1))[:2])
    value, error = np.swapaxes(found, 0, 1).reshape(2, *np.shape(keys), -1)
    return Estimate(value, error, windows)


def simulate_one_step_terms(
    attention: ArrayLike, tokens: ArrayLike, values: ArrayLike
) -> tuple[Floats, Floats]:
    """`one_step_terms`: the fitted K @ v̄, and the measured mean output less that, each [V, d].

    Args:
        attention: [W, T, T], query by key.
        tokens: [W, T], types from 0 to V - 1.
        values: [W, T, d].
    """
    pattern = probabilities("attention", attention, ("W", "T", "T"))
    ids = finite_array("tokens", tokens, pattern.shape[:2], low=0).astype(np.int64)
    types = int(ids.max()) + 1
    model = Replay(types, pattern, finite_array("values", values, (*ids.shape, "d")))
    field = measure.fit(model, ids, rounds=1, batch_tokens=ids.size)
    fitted = field.layers[0]
    step = fitted.corpus.apply(fitted.values[: field.types.seen], field.types, model.backend)[:, 0]
    predicted, mean = (measure.by_id(field, table, types) for table in (step, field.centroids[0]))
    return predicted, mean - predicted


def simulate_induction_attention(gain: ArrayLike, other_keys: ArrayLike) -> Floats:
    """`induction_attention`, read from the kernel of one window.

    Args:
        gain: κ, by which the matched key's logit lies above the others'.
        other_keys: their number, at least 2. It broadcasts with `gain`.
    """

    def attention(strength: float, others: int) -> float:
        model = SyntheticModel(others, Head(InductionMatch(strength=strength)), start=False)
        field = measure.fit(model, _one_repeat("other_keys", others), rounds=1)
        # Of the two queries of type 0, only the second sees type 1.
        return 2 * measure.kernel_matrix(field, others)[0, 1]

    return np.vectorize(attention)(gain, other_keys)


def simulate_induction_deviation(
    gain: ArrayLike, target_value: ArrayLike, other_values: ArrayLike, *, seed: int = 0
) -> Floats:
    """`induction_deviation`, [*gain.shape, d], against the mean field fitted at gain 0.

    Args:
        gain: κ, as in `induction_attention`.
        target_value: the value of the key that is matched, [d].
        other_values: those of the other keys, [m, d].
        seed: draws the windows that are fitted.
    """
    target = finite_array("target_value", target_value, ("d",))
    others = finite_array("other_values", other_values, ("m", len(target)))
    if (types := len(others)) < 2:
        raise AttnfieldError("other_values needs two rows, for the repeated token")
    # The repeated type stands for two of the other keys, which get equal attention.
    values = np.vstack([others[:2].mean(0), target, others[2:]])

    def model(strength: float) -> SyntheticModel:
        head = Head(InductionMatch(strength=strength))
        return SyntheticModel(types, head, values=values, start=False)

    field = measure.fit(model(0), Zipf(types, 0).sample(256, types + 1, seed, start=False))
    probe = torch.from_numpy(_one_repeat("other_values", types))
    terms = (dict(deviations(Expectation(model(g), field, probe)))[0] for g in np.ravel(gain))
    return np.reshape([t.routing[0, 0, -1].numpy() for t in terms], (*np.shape(gain), -1))


def _one_repeat(name: str, types: int) -> np.ndarray:
    """The window 0, 1, ..., types - 1, 0, whose last query matches the key of type 1."""
    return np.arange(whole_number(name, types, low=2) + 1)[None] % types


def _log(name: str, weights: ArrayLike, shape: tuple[int | str, ...]) -> Floats:
    array = finite_array(name, weights, shape, low=0)
    return np.log(array, out=np.full_like(array, _LOG_ZERO), where=array > 0)


def _pairs(language: Language, pair_weights: ArrayLike) -> MatrixPairs:
    return MatrixPairs(_log("pair_weights", pair_weights, (language.types,) * 2))


def _planted_model(
    language: Language, pair: ArrayLike, lag: ArrayLike, start: ArrayLike | None
) -> SyntheticModel:
    on_start = np.ones(language.types) * (1 if start is None else np.asarray(start))
    head = Head(
        _pairs(language, pair),
        LagProfile(_log("lag_weights", lag, ("lags",))),
        StartSink(_log("start_weight", on_start, (language.types,))),
    )
    return SyntheticModel(language.types, head, width=1, start=start is not None)


def _unmasked(
    frequencies: ArrayLike, pair_weights: ArrayLike, values: ArrayLike | None = None
) -> tuple[Language, SyntheticModel]:
    p = probabilities("frequencies", frequencies, ("V",))
    language = Markov(np.tile(p, (len(p), 1)))
    head = Head(_pairs(language, pair_weights))
    return language, SyntheticModel(len(p), head, width=1, values=values, causal=False, start=False)


def _first_kernel(
    model: SyntheticModel, tokens: np.ndarray, shards: int = measure.SHARDS
) -> Estimate:
    value, error, samples = measure.measure_kernels(model, tokens, shards)
    return Estimate(value[0, 0], error[0, 0], samples)
