"""Nested dataclasses of tensors, to and from a flat list of names such as `layers.0.values`."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property, partial
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from attnfield.theory.field.context_kernel import ContextKernel

type Readers = dict[str, Callable[[], Tensor]]
"""For each name, the call that gives its tensor."""

_kinds_of_parts = cache(get_type_hints)


@dataclass
class _Whole:
    """Reads every part of a node at once."""

    node: Any

    def __call__(self) -> Any:
        return copy(self.node)


def flatten(node: Any, prefix: str = "", leave: type = Tensor) -> Iterator[tuple[str, Any]]:
    """Every tensor under `node`, with its name. Of one that has not been read, and whose reader is
    of the type `leave`, that reader."""
    if isinstance(node, Tensor | leave):
        yield prefix.removesuffix("."), node
    elif isinstance(node, _Whole):
        yield from flatten(node.node, prefix, leave)
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from flatten(child, f"{prefix}{key}.", leave)
    elif is_dataclass(node):
        for name in (part.name for part in fields(node)):
            unread = None if name in vars(node) else vars(node)["_unread"][name]
            child = unread if isinstance(unread, _Whole | leave) else getattr(node, name)
            yield from flatten(child, f"{prefix}{name}.", leave)


def under(prefix: str, readers: Readers) -> Readers:
    return {name: read for name, read in readers.items() if name.startswith(prefix)}


def rebuild(kind: Any, readers: Readers, prefix: str = "", **given: Any) -> Any:
    """The dataclass `kind`, with each tensor read when it is first used.

    A part is a tensor, a dataclass or a dict by number, or is `given`. An optional one may be
    absent. Any other that is absent raises KeyError now.
    """
    node: Any = object.__new__(_read_on_use(kind))
    readers = under(prefix, readers)
    unread = {
        name: _reader(part, readers, f"{prefix}{name}.")
        for name, part in _kinds_of_parts(kind).items()
        if name not in given
    }
    vars(node).update(given, _unread=unread)
    return node


def _reader(kind: Any, readers: Readers, prefix: str) -> Callable[[], Any]:
    if kind is Tensor:
        return readers[prefix.removesuffix(".")]
    if NoneType in get_args(kind):
        (present,) = set(get_args(kind)) - {NoneType}
        stored = any(f"{name}.".startswith(prefix) for name in readers)
        return _reader(present, readers, prefix) if stored else lambda: None
    if get_origin(kind) is dict:
        below = (name.removeprefix(prefix) for name in readers if name.startswith(prefix))
        keys = sorted({int(name.partition(".")[0]) for name in below})
        parts = {key: _reader(get_args(kind)[1], readers, f"{prefix}{key}.") for key in keys}
        return lambda: {key: read() for key, read in parts.items()}
    node = rebuild(kind, readers, prefix)
    # Backends take all of a context kernel at once, so it is read whole.
    return _Whole(node) if kind is ContextKernel else lambda: node


@cache
def _read_on_use(kind: Any) -> type:
    """A subclass whose parts are cached properties. A copy or a pickle of it is a plain `kind`."""
    names = [part.name for part in fields(kind)]

    def read(name: str, node: Any) -> Any:
        return node._unread[name]()

    def reduce(node: Any) -> tuple[Any, ...]:
        return kind, tuple(getattr(node, name) for name in names)

    properties = {name: cached_property(partial(read, name)) for name in names}
    return type(kind.__name__, (kind,), {**properties, "__reduce__": reduce})
