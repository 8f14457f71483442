"""Running modules our way for the length of one call, and leaving them as they were.

A hook or a patched `forward` belongs to the user's own modules, and would not follow a copy. So
what we need changed, such as dropout and the attention function, is a list of overrides that is
put in place around each call.
"""

import copy
import threading
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from attnfield.theory.core.variables import setting

type Override = tuple[MutableMapping[Any, Any], Any, Any]
"""A dict, such as `vars(module)`, a key, and the value that it is to have."""

_ABSENT = sentinel("_ABSENT")
_lock = threading.RLock()
"""One for all models, since two of them may share modules."""
_borrowed: ContextVar[bool] = ContextVar("borrowed", default=False)


class _Eager:
    """Inside, compiled code runs as written. The compiler's stance is one for the whole process,
    so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


eager = _Eager()


def is_borrowed() -> bool:
    """Whether this thread is inside `borrowed`."""
    return _borrowed.get()


@contextmanager
def borrowed(overrides: Iterable[Override] = ()) -> Iterator[None]:
    """Inside, `overrides` hold, compiled code runs as written, and our other threads wait."""
    undo = []
    with _lock, eager, setting(_borrowed, True):
        try:
            for mapping, key, value in overrides:
                undo.append((mapping, key, mapping.get(key, _ABSENT)))
                mapping[key] = value
            yield
        finally:
            for mapping, key, value in reversed(undo):
                if value is _ABSENT:
                    mapping.pop(key, None)
                else:
                    mapping[key] = value


def frozen(
    modules: Iterable[nn.Module],
    device: torch.device | None,
    dtype: torch.dtype | None,
    made: dict[int, Any],
) -> list[Override]:
    """No dropout and no gradient for the weights, which move only if `device` or `dtype` is given.

    `made` holds the tensors made so far by the id of their original, so that ties stay tied.
    """
    overrides: list[Override] = []
    for module in modules:
        if module.training:
            overrides.append((vars(module), "training", False))
        for name, weight in module._parameters.items():
            if type(weight) is not nn.Parameter:  # A quantised weight has a class of its own.
                continue
            if id(weight) not in made:
                cast = dtype if weight.is_floating_point() and weight.itemsize > 1 else None
                made[id(weight)] = nn.Parameter(weight.detach().to(device, cast), False)
            overrides.append((module._parameters, name, made[id(weight)]))
        if device is not None:
            buffers = module._buffers
            overrides += [(buffers, n, b.to(device)) for n, b in buffers.items() if b is not None]
    return overrides


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    """Every config object that a module of `model` reads."""
    held = (vars(module).get("config") for module in model.modules())
    configs = [config for config in held if isinstance(config, PreTrainedConfig)]
    configs = list({id(config): config for config in configs}.values())
    return list(
        {id(c): c for config in configs for c in (config, config.get_text_config())}.values()
    )


def twin(module: nn.Module, made: dict[int, Any]) -> Any:
    """A copy of the module tree and its configs that shares the weights. `made` is its memo.

    Borrowing it touches nothing that the user's other threads can see.
    """
    if id(module) not in made:
        made[id(module)] = new = object.__new__(type(module))
        state = vars(new)
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, made)
            state[name] = value.copy() if isinstance(value, dict | set) else value
        for name, child in module._modules.items():
            state["_modules"][name] = None if child is None else twin(child, made)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.ndim == 1:  # LongRoPE rewrites its frequencies.
                state["_buffers"][name] = buffer.clone()
    return made[id(module)]
