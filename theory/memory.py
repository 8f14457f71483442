"""Getting memory, and walking it, in the ways that a CPU is fastest at."""

import ctypes
import platform
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

_CACHE_BYTES = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for a large table. NumPy asks for huge pages, which scattered access needs."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, dtype=str(dtype).removeprefix("torch.")))


def cache_sized(count: int, item_bytes: int, device: torch.device) -> Iterator[slice]:
    """Runs of items that stay in a CPU's cache over several passes. A GPU takes all at once."""
    step = max(1, _CACHE_BYTES // item_bytes) if device.type == "cpu" else count
    return (slice(first, first + step) for first in range(0, count, step))


@cache
def keep_freed_activations() -> None:
    """Have glibc reuse a block's activations, which it would hand back and fault in again.

    The process then holds up to 256 MiB more. 32 MiB is the most that glibc keeps in one piece.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
