"""Checks of the corpus kernel: its value, its limits and its sampling error."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Head, Markov, SyntheticModel, measure
from attnfield.theory import closed_forms
from attnfield.validation import curves
from attnfield.validation.check import Check, rate_check, worst_entry, z_multiplier

_SUCCESSORS = np.array([[0, 1, 1, 2], [0, 1, 2, 2], [0, 0, 1, 2]])
"""A chain that is not reversible, as four equally likely moves from each type."""
TRANSITION = np.eye(3)[_SUCCESSORS].mean(1)
_TEXT_LENGTH = 5


def planted_kernel_check(seed: int = 0) -> Check:
    """The estimator on a planted head over a Markov language, against the exact kernel.

    Args:
        seed: draws the model and the text.
    """
    return _entries_check("kernel: planted head, Markov text", curves.kernel_entries(seed))


def sampled_kernel_checks(seed: int) -> Iterator[Check]:
    yield planted_kernel_check(seed)
    yield _entries_check("kernel: planted head, no start token", curves.kernel_entries(seed, False))


def exact_kernel_checks(seed: int) -> Iterator[Check]:
    """On every window of a small chain, in its exact proportion, sampling error is zero."""
    language = Markov(TRANSITION)
    text = every_window()
    windows = np.insert(text, 0, 3, axis=1)
    context, pairs = windows.shape[1], synthetic.LowRankPairs(seed=seed)

    def estimated(head: Head, start: bool = True, dtype: str = "float64") -> np.ndarray:
        model = SyntheticModel(3, head, start=start, dtype=dtype)
        return measure.kernel_matrix(measure.fit(model, windows if start else text, rounds=1), 3)

    def exact(head: Head, start: bool = True) -> np.ndarray:
        weights = head.weights(3, _TEXT_LENGTH + start, start)
        return closed_forms.exact_kernel(language.transition, *weights)

    head = Head(pairs, synthetic.LagProfile([0, 1, -1, 0.5]), synthetic.StartSink([1, 0, -1]))
    sharp = Head(synthetic.MatrixPairs(20 * np.tanh(pairs.table(3))))
    yield worst_entry("kernel: every window", exact(head), estimated(head))
    yield worst_entry(
        "kernel: every window, no start token", exact(head, False), estimated(head, False)
    )
    yield worst_entry("kernel: every window, logits to ±20", exact(sharp), estimated(sharp))
    # A weight passes through a few dozen roundings, and the sums are in float64.
    rounding = 64 * np.finfo(np.float32).eps
    yield worst_entry("kernel: float32", exact(head), estimated(head, dtype="float32"), rounding)
    target = exact(head)
    inverse = synthetic.head_with_kernel(target, language, context)
    yield worst_entry("kernel: a head built to have it", target, estimated(inverse))


def long_context_checks(seed: int) -> Iterator[Check]:
    case, sizes = curves.independent_case(seed), [16, 32, 64, 128]
    limit = closed_forms.long_context_kernel(*case)
    found = [
        synthetic.simulate_long_context_kernel(*case, keys=m, windows=2**17 // m, seed=seed * m + m)
        for m in sizes
    ]
    # Finite length shows on the diagonal, and in the trace its sampling errors nearly cancel.
    yield rate_check("long context: 1/m", -1, sizes, [np.trace(k.value - limit) for k in found])
    values, errors, samples = zip(*found[-2:], strict=True)
    yield _limit_check("long context: limit", limit, values, errors, samples[0])


def fluctuation_checks(seed: int) -> Iterator[Check]:
    table = curves.fluctuation(seed)
    means = table.groupby("keys").measured.mean()
    yield rate_check("fluctuation: 1/m", -1, means.index, means)
    predicted, values, errors = (
        (table[column] * table["keys"]).to_numpy().reshape(len(means), -1)[-2:]
        for column in ("predicted", "measured", "standard_error")
    )
    yield _limit_check("fluctuation: m × variance", predicted[0], values, errors, table.samples[0])


def estimation_checks(seed: int) -> Iterator[Check]:
    table = curves.convergence(seed)
    rate = closed_forms.ESTIMATION_RATE
    yield rate_check("estimation error: windows^-1/2", rate, table.windows, table.measured)
    ratios, draws = table.measured / table.predicted, int(table.samples.sum())
    # The prediction is an estimate too, in which a shard counts as one fit does.
    variance = np.mean((table.standard_error / table.measured) ** 2) / len(table)
    spread = np.sqrt(variance * (1 + draws / curves.CALIBRATION_SHARDS))
    yield Check(
        "estimation error: log ratio to the standard error",
        0.0,
        float(np.log(ratios).mean()),
        float(z_multiplier(draws) * spread),
    )


def _entries_check(name: str, table: pd.DataFrame) -> Check:
    tolerance = z_multiplier(table.samples[0]) * table.standard_error
    return worst_entry(name, table.predicted, table.measured, tolerance)


def _limit_check(
    name: str, limit: ArrayLike, values: ArrayLike, errors: ArrayLike, samples: int
) -> Check:
    """From independent measurements at m and 2m, 2·f(2m) - f(m) cancels the term in 1/m."""
    (short, long), (short_error, long_error) = np.asarray(values), np.asarray(errors)
    tolerance = z_multiplier(samples) * np.hypot(short_error, 2 * long_error)
    return worst_entry(name, limit, 2 * long - short, tolerance)


def every_window() -> np.ndarray:
    """The chain is doubly stochastic, so every first token is equally likely."""
    windows = np.array(list(product(range(3), *[range(4)] * (_TEXT_LENGTH - 1))))
    for i in range(1, _TEXT_LENGTH):
        windows[:, i] = _SUCCESSORS[windows[:, i - 1], windows[:, i]]
    return windows
