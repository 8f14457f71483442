"""Which version of an inner loop runs: Numba on the CPU, torch everywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numba
import numpy as np
import torch
from torch import Tensor

# Sums may be reordered, which lets them vectorise. Infinities and NaNs keep their meaning.
FASTMATH = {"reassoc", "contract", "nsz", "arcp"}

_CACHE_BYTES = 1 << 21

_torch_only = ContextVar("torch_only", default=False)


@contextmanager
def torch_only() -> Iterator[None]:
    """Run the GPU's code path on the CPU too."""
    token = _torch_only.set(True)
    try:
        yield
    finally:
        _torch_only.reset(token)


def uses_numba(device: torch.device) -> bool:
    return device.type == "cpu" and not _torch_only.get()


def threads() -> int:
    """Torch's thread count, to which Numba's is set so that one setting governs both."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != count:  # Starting Numba's pool resets the shared OpenMP one.
        torch.set_num_threads(count)
    return count


def cache_sized(count: int, item_bytes: int, device: torch.device) -> Iterator[slice]:
    """Runs of items that stay in a CPU's cache over several passes. A GPU takes all at once."""
    step = max(1, _CACHE_BYTES // item_bytes) if device.type == "cpu" else count
    return (slice(first, first + step) for first in range(0, count, step))


def zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for a large table. NumPy asks for huge pages, which scattered access needs."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, dtype=str(dtype).removeprefix("torch.")))


# glibc hands freed memory back, and faults it in again at every block, once it exceeds twice the
# largest allocation that it has unmapped. It counts those up to 32 MiB, so show it one such.
np.empty((32 << 20) - 8192, dtype=np.uint8)
