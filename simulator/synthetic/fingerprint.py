"""A digest of nested settings that is the same in every process."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from torch import Tensor


def fingerprint(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(len(piece).to_bytes(8) + piece)
    return digest.hexdigest()[:32]


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, np.ndarray | Tensor):
        array = value.numpy() if isinstance(value, Tensor) else value
        yield from (f"{array.dtype}{array.shape}".encode(), array.tobytes())
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, dict):
        yield from _pieces(sorted(value.items()))
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield value.__qualname__.encode()
        # A user's own part is defined by its code, where that can be read.
        if not (getattr(value, "__module__", None) or "").startswith("attnfield."):
            with suppress(OSError, TypeError):
                yield inspect.getsource(value).encode()
    elif hasattr(value, "__dict__"):
        yield from _pieces((type(value), vars(value)))
    else:
        yield repr(value).encode()
