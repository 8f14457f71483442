"""One comparison of theory with simulation, and the statistics that set its tolerance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from attnfield.theory.core.errors import AttnfieldError

EXACT_TOLERANCE = 1e-9
"""For forms that hold at finite size, in float64."""

RATE_TOLERANCE = 0.1
"""For a fitted exponent."""

_COMPARISONS_PER_RUN = 2000
_FALSE_ALARMS_PER_RUN = 1e-3


@dataclass(frozen=True)
class Check:
    """A named prediction, what was measured, and how far apart the two may be.

    Args:
        check: its name.
        predicted: by the theory.
        measured: on the simulator.
        tolerance: the largest difference that passes.
    """

    check: str
    predicted: float
    measured: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether the two agree within the tolerance. A NaN anywhere fails."""
        return bool(abs(self.measured - self.predicted) <= self.tolerance)


def worst_entry(
    name: str, predicted: ArrayLike, measured: ArrayLike, tolerance: ArrayLike = EXACT_TOLERANCE
) -> Check:
    """Compare arrays, which broadcast, by the entry that uses most of its tolerance (or a NaN).

    Args:
        name: of the check.
        predicted: by the theory.
        measured: on the simulator.
        tolerance: for each entry. By default, that of an exact form in float64.
    """
    expected, found, allowed = (
        a.ravel() for a in np.broadcast_arrays(predicted, measured, tolerance)
    )
    error = np.abs(found - expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        worst = np.argmax(np.where((error == 0) & (allowed == 0), 0, error / allowed))
    return Check(name, float(expected[worst]), float(found[worst]), float(allowed[worst]))


def fitted_rate(sizes: ArrayLike, errors: ArrayLike) -> float:
    """The least-squares exponent r in errors ∝ sizes^r. NaN unless every error is positive."""
    if not np.all(np.greater(errors, 0)):
        return float("nan")
    return float(stats.linregress(np.log(sizes), np.log(errors)).slope)


def rate_check(name: str, exponent: float, sizes: ArrayLike, errors: ArrayLike) -> Check:
    """Check that errors ∝ sizes^exponent.

    Args:
        name: of the check.
        exponent: the predicted one.
        sizes: [n], positive.
        errors: [n], measured at those sizes.
    """
    return Check(name, exponent, fitted_rate(sizes, errors), RATE_TOLERANCE)


def z_multiplier(samples: int | None = None) -> float:
    """The standard errors to allow, so that 2,000 comparisons all pass on 999 seeds in 1,000.

    This is the two-sided Bonferroni bound, about 5.03.

    Args:
        samples: from how many the standard error was estimated, for Student's wider bound.
    """
    tail = _FALSE_ALARMS_PER_RUN / _COMPARISONS_PER_RUN / 2
    return float(stats.norm.isf(tail) if samples is None else stats.t.isf(tail, samples - 1))


def mean_check(name: str, predicted: ArrayLike, samples: ArrayLike) -> Check:
    """Check the mean of independent `samples` [N, ...] against `predicted` [...].

    The exact tolerance is added, so that rounding cannot fail an entry with no variance.

    Args:
        name: of the check.
        predicted: the mean by the theory.
        samples: at least two.
    """
    draws = np.atleast_1d(np.asarray(samples, dtype=np.float64))
    if len(draws) < 2:
        raise AttnfieldError(f"the check {name!r} needs two samples or more, for a standard error")
    tolerance = z_multiplier(len(draws)) * stats.sem(draws, axis=0) + EXACT_TOLERANCE
    return worst_entry(name, predicted, draws.mean(axis=0), tolerance)
