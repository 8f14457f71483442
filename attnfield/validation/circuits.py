"""Checks of attribution, on a circuit among heads that deviate or matter, but not both."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Head, SyntheticModel, measure
from attnfield.theory import closed_forms
from attnfield.theory.analysis import attribution
from attnfield.theory.analysis.deviation import split_terms
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.substitution import Edit, Mode, Substituted
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.model import Attention
from attnfield.validation import contexts, curves
from attnfield.validation.check import Check, worst_entry

type Readout = Callable[[Tensor], Tensor]
CIRCUIT, DISTRACTORS, STEADY = 0, [1, 2], 3
WIDTH, _GAIN, _PEAK = 16, 3.0, 4.0
_STEP, _SLOPE_TOLERANCE = 1e-5, 1e-7
"""A central difference errs by step² · m‴ / 6, which this allows for m‴ up to 6,000."""


def planted_circuit(types: int, gain: float, seed: int) -> SyntheticModel:
    """One layer, to be read out at the first coordinate of its last position.

    Head 0 is an induction head. So is head 1, and head 2 attends at random, but neither writes to
    that coordinate. Head 3 does, and attends to the previous token as its mean field expects.
    """
    match = synthetic.InductionMatch(strength=gain)
    parts = (
        match,
        match,
        synthetic.Noise(seed=seed, strength=gain),
        synthetic.LagPeak(strength=_PEAK),
    )
    model = SyntheticModel(types, list(map(Head, parts)), width=WIDTH, start=False, seed=seed)
    model.output_maps(0)[DISTRACTORS, :, 0] = 0
    return model


def linear_checks(seed: int) -> Iterator[Check]:
    """At gain 0 the mean field is uniform, so the circuit's effect is a closed form."""
    types = curves.TYPES
    model = planted_circuit(types, _GAIN, seed)
    text = synthetic.Zipf(types, 0).sample(256, types + 1, seed, start=False)
    field = measure.fit(planted_circuit(types, 0, seed), text, 2 * measure.EXACT_ROUNDS)
    tokens = torch.arange(types + 1)[None] % types  # The last query matches the key of type 1.
    case = Expectation(model, field, tokens)
    _, traces = attribution.backward_pass(model, tokens, [0], lambda stream: stream[:, -1, 0])
    trace, terms = traces[0], split_terms(traces[0].attention, case, 0)
    effects = attribution.term_effects(trace, terms)[0].sum((1, 2)).numpy()
    # What each key's value adds to the readout, through each head: [H, T].
    reads = (trace.attention.values[:, 0] @ model.output_maps(0)[..., :1])[..., 0].numpy()

    others = np.delete(reads[CIRCUIT], 1)[:, None]
    predicted = closed_forms.induction_deviation(_GAIN, reads[CIRCUIT, 1:2], others)
    yield worst_entry("effect: planted circuit, linear readout", predicted, effects[CIRCUIT])
    excess = closed_forms.induction_attention(_GAIN, types) - 1 / (types + 1)
    shares = np.where(np.arange(types + 1) == 1, excess, -excess / types)
    mixture = attribution.Mixture(case.pattern(0), case.values(0))
    by_key = attribution.key_effects(trace, mixture, tokens >= 0)[:, CIRCUIT, 0].numpy()
    yield worst_entry("effect: planted circuit, by key", shares * reads[CIRCUIT], by_key)
    # As a share of the deviation, so that a head that failed to deviate would give NaN.
    sizes = terms.total[DISTRACTORS].flatten(1).norm(dim=1).numpy()
    yield worst_entry("effect: none for heads that only deviate", 0, effects[DISTRACTORS] / sizes)
    yield worst_entry("effect: none for a head that only matters", 0, effects[STEADY])
    weights = np.exp(_PEAK * (np.arange(types + 1) == types - 1))
    ablated = attribution.query_effects(trace, torch.zeros(4, WIDTH // 4))[0, STEADY].sum()
    predicted = weights @ reads[STEADY] / weights.sum()
    yield worst_entry("effect: that head against zero", predicted, ablated.numpy())


def slope_checks(seed: int) -> Iterator[Check]:
    """Two layers whose heads read one another, with a norm and a curved readout."""
    heads = [
        Head(synthetic.InductionMatch(strength=_GAIN), synthetic.Content(seed=seed)),
        Head(*curves.planted_head(seed).parts, synthetic.Content(seed=seed + 1)),
    ]
    model = SyntheticModel(curves.TYPES, heads, layers=2, norm=True, positional=1, seed=seed)
    case = contexts.planted_case(seed, model)

    def readout(stream: Tensor) -> Tensor:
        return stream[:, -1].log_softmax(-1)[:, 0]

    _, traces = attribution.backward_pass(model, case.tokens, [0, 1], readout)
    found = [
        attribution.term_effects(trace, split_terms(trace.attention, case, layer)).sum(-1)
        for layer, trace in traces.items()
    ]
    effects, routing = torch.stack(found, 1).flatten(1, 2).numpy()
    starts: dict[str, Mode] = {"whole": "intact", "routing": "values"}
    for (name, start), measured in zip(starts.items(), (effects, routing), strict=True):
        slopes = [_slope(case, readout, n, head, start) for n in (0, 1) for head in (0, 1)]
        name = f"effect: {name}, by finite differences"
        yield worst_entry(name, np.array(slopes), measured, _SLOPE_TOLERANCE)


def _slope(case: Expectation, readout: Readout, layer: int, head: int, start: Mode) -> np.ndarray:
    """How fast each window's metric changes as a head moves from `context` towards `start`."""
    ends = [Substituted(case, [Edit(mode, {layer: [head]})]) for mode in (start, "context")]

    def metric(step: float) -> Tensor:
        def attend(index: int, attention: Attention) -> Tensor:
            one, other = (end(index, attention) for end in ends)
            return attention.output() + step * (one - other)

        return readout(run_blocks(case.model, case.tokens, attend))

    return ((metric(_STEP) - metric(-_STEP)) / (2 * _STEP)).numpy()
