"""A layer's large tables stay on its device. What is done with one travels there, and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attnfield.theory.core.trees import map_tensors


def moved[Tree](tree: Tree, device: torch.device) -> Tree:
    """`tree` with its tensors on `device`."""
    return map_tensors(tree, lambda tensor: tensor.to(device))


def _current(device: torch.device) -> AbstractContextManager[object]:
    """A Triton kernel runs on the current GPU, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def beside[Tree](
    table: Tensor, home: torch.device, work: Callable[..., Tree], *arguments: Any
) -> Tree:
    """`work(*arguments)` on the device of `table`, from arguments at `home` to a result there."""
    if table.device == home:
        return work(*arguments)
    with _current(table.device):
        return moved(work(*moved(arguments, table.device)), home)


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]` on the device of `rows`."""
    found = table.index_select(0, rows.flatten().to(table.device))
    return found.to(rows.device).view(*rows.shape, *table.shape[1:])
