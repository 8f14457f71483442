"""What runs the inner loops. A model chooses its backend once, when it is opened."""

import logging
import os
from functools import cache
from importlib.util import find_spec

import torch

from attnfield.theory.backends.protocol import Backend
from attnfield.theory.backends.reference import ReferenceBackend
from attnfield.theory.core.errors import AttnfieldError
lazy from attnfield.theory.backends.checked import CheckedBackend
lazy from attnfield.theory.backends.cpu.backend import CpuBackend
lazy from attnfield.theory.backends.triton.backend import TritonBackend

__all__ = ["Backend", "choose_backend"]

OVERRIDE = "ATTNFIELD_BACKEND"
_NAMES = "cpu", "triton", "reference"


def choose_backend(device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """The fastest for a model of `dtype` on `device`, unless ATTNFIELD_BACKEND names another."""
    name = os.environ.get(OVERRIDE) or ("cpu" if device.type == "cpu" else "triton")
    return _backend(name, device, dtype)


@cache
def _backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if name not in _NAMES:
        raise AttnfieldError(f"{OVERRIDE} must be one of {', '.join(_NAMES)}, not {name!r}")
    if name == "cpu" and device.type == "cpu":
        return CpuBackend(device)
    if name == "triton" and find_spec("triton") is None:
        logging.getLogger("attnfield").warning(
            f"Triton is not installed, so the slower reference backend runs on {device}"
        )
    elif name == "triton":
        return CheckedBackend(TritonBackend(device, dtype), device, dtype)
    return ReferenceBackend(device)
