"""The simulator, run through the estimator, against the closed forms."""

from attnfield.validation.check import Check
from attnfield.validation.kernels import planted_kernel_check
from attnfield.validation.runner import Validation, validate

__all__ = ["Check", "Validation", "planted_kernel_check", "validate"]
