"""An exponential that LLVM can vectorise: Numba's own is a scalar call into libm."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic, overload

# Set here so that a caller's fastmath cannot reassociate the range reduction away.
_FASTMATH = {"contract"}

# Taylor degree, and the arguments between which the result is a normal number.
_DEGREE_AND_RANGE = {32: (7, -86.0, 88.72283), 64: (12, -707.0, 709.782712893384)}

# ln 2 in two parts. The first has few enough bits that its multiples are exact.
_LN2_PARTS = {32: (0.693359375, -2.12194440e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}


@intrinsic
def _shift_into_exponent(typing_context: Any, x: Any) -> Any:
    """The float whose exponent field is the low bits of x's mantissa."""
    mantissa_bits = np.finfo(x.name).nmant

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = context.get_value_type(types.Integer.from_bitwidth(x.bitwidth))
        shifted = builder.shl(builder.bitcast(args[0], integer), integer(mantissa_bits))
        return builder.bitcast(shifted, args[0].type)

    return x(x), codegen


def _exp(x: float) -> float:
    """What runs when compilation is switched off."""
    return np.exp(x)


@overload(_exp, jit_options={"fastmath": _FASTMATH, "forceinline": True})
def _exp_for_type(x: Any) -> Callable[..., Any] | None:
    if not isinstance(x, types.Float):
        return None
    real = np.dtype(x.name).type
    info = np.finfo(real)
    degree, *limits = _DEGREE_AND_RANGE[x.bitwidth]
    lowest, highest = map(real, limits)
    ln2_high, ln2_low = map(real, _LN2_PARTS[x.bitwidth])
    log2e, zero, infinity = real(1 / math.log(2)), real(0), real(np.inf)
    # Adding this rounds to an integer k and leaves the biased exponent of 2^(k-1) in the low bits.
    # The series is doubled to match, since 2^k itself overflows just before exp does.
    rounder = real(1.5 * 2.0**info.nmant + info.maxexp - 2)
    leading, *series = (real(2 / math.factorial(power)) for power in range(degree, -1, -1))
    coefficients = np.array(series)

    def implementation(x: Any) -> Any:
        rounded = x * log2e + rounder
        k = rounded - rounder
        remainder = (x - k * ln2_high) - k * ln2_low
        total = leading
        for index in range(degree):
            total = total * remainder + coefficients[index]
        result = total * _shift_into_exponent(rounded)
        result = zero if x < lowest else result
        return infinity if x > highest else result

    return implementation


@njit(cache=True, fastmath=_FASTMATH, forceinline=True)
def exp(x: float) -> float:
    """e^x in x's own precision, float32 or float64, to about two units in the last place.

    Gives 0 below -86 (float32) or -707 (float64), -inf included; inf on overflow; NaN for NaN.
    A caller that passes -inf must leave `ninf` out of its own fastmath flags.
    """
    return _exp(x)
