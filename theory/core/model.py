"""The protocol that synthetic and pretrained models both meet.

Shapes, here and throughout: B windows of T positions, H query heads, Hv value heads (fewer
than H under grouped queries), d numbers in a head, w in the residual stream, V token ids.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from attnfield.theory.core.patterns import Pattern, widened

if TYPE_CHECKING:
    from attnfield.theory.backends.protocol import Backend


@dataclass(frozen=True)
class Architecture:
    """What an estimator has to know about a model before running it."""

    layers: int
    heads: int
    value_heads: int
    head_dim: int
    width: int
    vocabulary: int
    start_token: int | None
    causal: bool
    sliding_windows: tuple[int | None, ...]
    """Per layer, the number of keys that a query sees, itself included. None is no limit."""
    max_context: int | None
    sinks: bool = False
    """Whether heads can give mass to no token, so that their rows sum to less than 1."""


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one batch. No weight is computed until it is asked for."""

    pattern: Pattern
    raw_values: Tensor
    """[Hv, B, T, d], in the model's own type."""
    backend: Backend

    @cached_property
    def values(self) -> Tensor:
        """[Hv, B, T, d], in the model's `precision`."""
        return widened(self.raw_values)

    def output(self, values: Tensor | None = None) -> Tensor:
        """A @ values, [H, B, T, d], with the layer's own values unless others are given."""
        return self.backend.attend(self.pattern, self.raw_values if values is None else values)


type Attend = Callable[[Attention], Tensor]
"""Stands in for a layer's heads: given their attention, returns their outputs [H, B, T, d]."""


def own_output(attention: Attention) -> Tensor:
    """The `Attend` that changes nothing."""
    return attention.output()


class Model(Protocol):
    """A model as a sequence of blocks whose head outputs can be replaced."""

    architecture: Architecture
    backend: Backend
    device: torch.device
    """Of every tensor that the model takes or gives."""
    precision: torch.dtype
    """Of attention, values and stored statistics: float32 or float64."""
    may_pad: bool
    """Whether a window's results are the same with padding after it."""

    def device_of(self, layer: int) -> torch.device:
        """Where the layer computes, and so where its tables are kept."""

    def token_embeddings(self) -> Tensor:
        """[V, any width], for grouping rare types."""

    def embed(self, tokens: Tensor) -> Tensor:
        """The first block's input, [B, T] -> [B, T, w]."""

    def block(
        self, layer: int, residual: Tensor, tokens: Tensor, attend: Attend = own_output
    ) -> Tensor:
        """One block, [B, T, w] -> [B, T, w], with its head outputs given by `attend`."""

    def values_only(self) -> Model:
        """A model that may skip queries and keys, for an `attend` that reads no pattern."""

    def output_maps(self, layer: int) -> Tensor:
        """Each head's W_O, [H, d, w], without the bias."""

    def output_scale(self, layer: int, outputs: Tensor) -> Tensor | None:
        """The factor [B, T] by which a norm after W_O scales `outputs`, if there is one."""


def batch_tokens(model: Model) -> int:
    """How many tokens to run at once."""
    return model.backend.batch_tokens(model.architecture.width)
