"""Changing the tensors inside nested containers."""

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from attnfield.theory.core.type_means import TypeGroups


def map_tensors[Tree](tree: Tree, change: Callable[[Tensor], Tensor]) -> Tree:
    """Apply `change` to every tensor in nested dataclasses, dicts, tuples and `TypeGroups`."""
    node: Any = tree
    if isinstance(node, Tensor):
        node = change(node)
    elif isinstance(node, dict):
        node = {key: map_tensors(child, change) for key, child in node.items()}
    elif isinstance(node, tuple):
        parts = [map_tensors(part, change) for part in node]
        node = type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)
    elif is_dataclass(node) and not isinstance(node, type):
        node = replace(
            node, **map_tensors({f.name: getattr(node, f.name) for f in fields(node)}, change)
        )
    elif isinstance(node, TypeGroups):
        node = copy.copy(node)
        vars(node).update(map_tensors(vars(node), change))
    return node


def with_parts[Tree](node: Tree, **parts: Any) -> Tree:
    """As `dataclasses.replace`, but the other parts of a loaded field stay unread."""
    changed = object.__new__(type(node))
    vars(changed).update(vars(node), **parts)
    return changed
