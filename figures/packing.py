"""Large arrays in few bits, for a page that reads them in place (templates/packed.js)."""

import base64

import numpy as np
from numpy.typing import NDArray

type Packed = dict[str, object]


def pack(codes: NDArray[np.number], bits: int) -> Packed:
    """Whole numbers end to end, in base64.

    Args:
        codes: of any shape.
        bits: for each.
    """
    width = 2 if bits <= 16 else 4
    whole = np.unpackbits(codes.astype(f">u{width}").ravel().view(np.uint8))
    packed = np.packbits(whole.reshape(-1, 8 * width)[:, -bits:])
    return {"bits": bits, "base64": base64.b64encode(packed.tobytes()).decode()}


def quantise(values: NDArray[np.floating], low: float, high: float, bits: int) -> Packed:
    """Code 0 is NaN, and the others divide a range evenly. Both ends and the middle are exact.

    Args:
        values: of any shape. They are clipped to the range.
        low: its start.
        high: its end.
        bits: for each.
    """
    step = (high - low) / (2**bits - 2)
    codes = np.rint((np.clip(values, low, high).astype(np.float32) - low) / step) + 1
    return pack(np.nan_to_num(codes), bits) | {"low": low, "step": step}
