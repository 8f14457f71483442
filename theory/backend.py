"""Which version of an inner loop runs: Numba on the CPU, torch everywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numba
import torch

# Sums may be reordered, which lets them vectorise. Infinities and NaNs keep their meaning.
FASTMATH = {"reassoc", "contract", "nsz", "arcp"}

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
