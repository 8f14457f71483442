"""What every public call does first, whatever state the caller has left torch in."""

import inspect
import os
import sys
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any, cast

import torch

from attnfield.theory.core.errors import AttnfieldError

_threads_lost = False


def _after_fork() -> None:
    """Numba's OpenMP threads do not survive a fork: the child would be killed, and a pool hang."""
    global _threads_lost
    with suppress(KeyError, ValueError):  # Numba was not imported, or had started no threads.
        _threads_lost = sys.modules["numba"].threading_layer() == "omp"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def require_own_threads() -> None:
    if _threads_lost:
        raise AttnfieldError(
            "this process was forked after its parent had started compute threads, which do not "
            'survive a fork: make the pool with multiprocessing.get_context("spawn")'
        )


def entry_point[Entry](public: Entry) -> Entry:
    """Run a function, or each public method of a class, without the caller's `torch.autocast`,
    which would round our products to half precision, and without its `torch.inference_mode`."""
    if isinstance(public, type):
        for name, member in list(vars(public).items()):
            if isinstance(member, cached_property):
                member.func = entry_point(member.func)
            elif inspect.isfunction(member) and not name.startswith("_"):
                setattr(public, name, entry_point(member))
        return public
    function: Any = public

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        require_own_threads()
        with_gradients = torch.is_grad_enabled()
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradients),
        ):
            return function(*args, **kwargs)

    return cast(Entry, call)
