"""Raw addresses, which the inner blocks take in place of arrays."""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils


@numba.njit(inline="always")
def address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


def row_pointer(builder: Any, matrix: Any, row: Any, element: Any) -> Any:
    """Emit a pointer to a row of `matrix`, which is (an address, bytes between rows)."""
    first, stride = cgutils.unpack_tuple(builder, matrix)
    return builder.inttoptr(builder.add(first, builder.mul(row, stride)), element.as_pointer())
