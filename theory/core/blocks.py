"""Running a model's blocks in turn, with their head outputs given by the caller."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention, Model

type AttendByLayer = Callable[[int, Attention], Tensor]
"""An `Attend` that is also told the layer."""


def intact(layer: int, attention: Attention) -> Tensor:
    return attention.output()


def block_outputs(
    model: Model,
    tokens: Tensor,
    attend: AttendByLayer = intact,
    layers: range | None = None,
    residual: Tensor | None = None,
) -> Iterator[Tensor]:
    """The stream [B, T, w] after each of `layers`, by default all, from the embedded `tokens`
    [B, T] or from the `residual` that enters the first."""
    residual = model.embed(tokens) if residual is None else residual
    for layer in range(model.architecture.layers) if layers is None else layers:
        residual = model.block(layer, residual, tokens, partial(attend, layer))
        yield residual


def run_blocks(
    model: Model,
    tokens: Tensor,
    attend: AttendByLayer = intact,
    layers: range | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The last of `block_outputs`, or with no layers the input."""
    residual = model.embed(tokens) if residual is None else residual
    for output in block_outputs(model, tokens, attend, layers, residual):
        residual = output
    return residual


class _Reached(Exception):
    """Carries a block's attention out of it."""


def attention_of(model: Model, layer: int, residual: Tensor, tokens: Tensor) -> Attention:
    """A block's attention, without the work that comes after it."""

    def stop(attention: Attention) -> Tensor:
        raise _Reached(attention)

    try:
        model.block(layer, residual, tokens, stop)
    except _Reached as reached:
        return reached.args[0]
    raise AttnfieldError(f"layer {layer} of this model computes attention out of our reach")


def attentions(
    model: Model,
    tokens: Tensor,
    depth: int,
    attend: AttendByLayer = intact,
    residual: Tensor | None = None,
) -> Iterator[Attention]:
    """The attention of each of the first `depth` blocks, once `attend` has had it.

    Blocks run only as they are asked for, and the last only as far as its attention.
    """
    seen: list[Attention] = []

    def keep(layer: int, attention: Attention) -> Tensor:
        seen.append(attention)
        return attend(layer, attention)

    residual = model.embed(tokens) if residual is None else residual
    for output in block_outputs(model, tokens, keep, range(depth - 1), residual):
        residual = output
        yield seen.pop()
    keep(depth - 1, attention_of(model, depth - 1, residual, tokens))
    yield seen.pop()
