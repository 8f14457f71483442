"""Closed forms that the simulator is checked against, on NumPy and SciPy alone."""

from attnfield.theory.closed_forms.estimation import ESTIMATION_RATE, kernel_standard_error
from attnfield.theory.closed_forms.finite_kernel import exact_kernel, stationary_distribution
from attnfield.theory.closed_forms.induction import induction_attention, induction_deviation
from attnfield.theory.closed_forms.long_context import fluctuation_variance, long_context_kernel
from attnfield.theory.closed_forms.one_step import one_step_terms

__all__ = [
    "ESTIMATION_RATE",
    "exact_kernel",
    "fluctuation_variance",
    "induction_attention",
    "induction_deviation",
    "kernel_standard_error",
    "long_context_kernel",
    "one_step_terms",
    "stationary_distribution",
]
