"""Room on glibc's heap for activations, which it would hand back and then fault in again."""

import weakref

import numpy as np

_PIECE_BYTES, _PIECES = (32 << 20) - (1 << 16), 8
"""32 MiB is the most that glibc takes from its heap in one piece."""
_held: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def reserve() -> object:
    """Keeps 256 MiB of heap from being trimmed, for as long as the result is held.

    Only the heap's top is ever handed back, so one untouched piece above a gap protects the gap.
    `mallopt` would do the same, but for the whole process and for good.
    """
    lid = _held.get(0)
    if lid is None:
        # The first piece is mapped. Once it is freed, glibc takes that size from the heap.
        np.empty(_PIECE_BYTES, np.uint8)
        pieces = [np.empty(_PIECE_BYTES - (1 << 12), np.uint8) for _ in range(_PIECES + 1)]
        lid = _held[0] = pieces[-1]
    return lid
