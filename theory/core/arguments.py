"""Checks on arguments. Each returns the value ready for use, or raises an error that names it."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnfield.theory.core.errors import AttnfieldError

type Floats = NDArray[np.float64]


def finite_array(
    name: str,
    value: ArrayLike,
    shape: tuple[int | str, ...] | None = None,
    low: float = -np.inf,
    high: float = np.inf,
) -> Floats:
    """A non-empty float64 array within [low, high]. A string in `shape` labels a free axis."""
    try:
        array = np.asarray(value, dtype=np.float64)
    except TypeError, ValueError:
        raise AttnfieldError(f"{name} must be a number or a regular array of numbers") from None
    if shape is not None and not _has_shape(array, shape):
        wanted = f"have shape [{', '.join(map(str, shape))}]" if shape else "be a single number"
        raise AttnfieldError(f"{name} must {wanted}, but has shape {list(array.shape)}")
    if array.size == 0:
        raise AttnfieldError(f"{name} is empty")
    if not np.isfinite(array).all():
        raise AttnfieldError(f"{name} holds NaN or infinity")
    if array.min() < low:
        raise AttnfieldError(f"{name} must be at least {low:g}, but holds {array.min():g}")
    if array.max() > high:
        raise AttnfieldError(f"{name} must be at most {high:g}, but holds {array.max():g}")
    return array


def _has_shape(array: Floats, shape: tuple[int | str, ...]) -> bool:
    """Free axes with the same label must be equally long."""
    free: dict[str, int] = {}
    return array.ndim == len(shape) and all(
        length == (free.setdefault(axis, length) if isinstance(axis, str) else axis)
        for length, axis in zip(array.shape, shape, strict=True)
    )


def finite_number(name: str, value: float, low: float = -np.inf, high: float = np.inf) -> float:
    return float(finite_array(name, value, (), low, high))


def whole_number(name: str, value: int, low: int = 1) -> int:
    if not isinstance(value, Integral) or value < low:
        raise AttnfieldError(f"{name} must be a whole number of at least {low}, not {value!r}")
    return int(value)


def probabilities(name: str, value: ArrayLike, shape: tuple[int | str, ...]) -> Floats:
    """Distributions along the last axis, renormalised to remove rounding."""
    array = finite_array(name, value, shape, low=0)
    totals = array.sum(axis=-1, keepdims=True)
    if np.abs(totals - 1).max() > 1e-6:
        raise AttnfieldError(f"{name} must sum to 1 along its last axis")
    return array / totals


def positive_number(name: str, value: float) -> float:
    if finite_number(name, value) <= 0:
        raise AttnfieldError(f"{name} must be positive, not {value}")
    return float(value)


def number_between(name: str, value: float, low: float, high: float) -> float:
    if not low < finite_number(name, value) < high:
        raise AttnfieldError(f"{name} must lie strictly between {low:g} and {high:g}, not {value}")
    return float(value)


def increasing_times(times: ArrayLike) -> Floats:
    instants = finite_array("times", times, ("R",), low=0)
    if (np.diff(instants) <= 0).any():
        raise AttnfieldError("times must increase")
    return instants


def common_cosine(tokens: int, cosine: float) -> tuple[int, float]:
    """n and a cosine that n independent unit vectors can all share."""
    n = whole_number("tokens", tokens, low=2)
    return n, number_between("cosine", cosine, -1 / (n - 1), 1)


def gaussian_moments(mean: ArrayLike, covariance: ArrayLike) -> tuple[Floats, Floats]:
    centre = finite_array("mean", mean, ("d",))
    spread = finite_array("covariance", covariance, (len(centre), len(centre)))
    rounding = 1e-10 * np.abs(spread).max()
    if np.abs(spread - spread.T).max() > rounding or np.linalg.eigvalsh(spread)[0] < -rounding:
        raise AttnfieldError("covariance must be symmetric and positive semi-definite")
    return centre, spread
