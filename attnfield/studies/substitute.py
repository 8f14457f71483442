"""Run a user's model with heads replaced by their mean field."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfield.heads import Heads, chosen_heads
from attnfield.pairing import FieldLike, pair
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.expectation import Expectation
from attnfield.theory.model import Attention
from attnfield.theory.substitution import Mode, require_mode, substituted


@contextmanager
def substitute(
    model: Any,
    field: FieldLike,
    heads: Heads = None,
    *,
    mode: Mode = "context",
    positions: Sequence[int] | None = None,
    allow_other_weights: bool = False,
) -> Iterator[dict[str, Any]]:
    """Inside the block, calls to the transformers `model` run with `heads` replaced.

    `positions` count from the start token, or back from each row's last real token if negative.
    The model is restored on the way out, whatever happens. Yields the labels of the run.
    """
    from attnfield.simulator.pretrained.intercept import intercepting

    require_mode(mode)
    if not hasattr(model, "get_decoder"):
        raise AttnfieldError("substitute takes a loaded transformers model, and then the field")
    pairing = pair(field, model=model, allow_other_weights=allow_other_weights)
    chosen = chosen_heads(pairing.mean_field, heads)

    def plan(tokens: Tensor, lengths: Tensor) -> Callable[[int, Attention], Tensor]:
        expectation = Expectation(pairing.model, pairing.mean_field, tokens)
        where = position_mask(positions, lengths, tokens.shape[1])
        return partial(attend_substituted, expectation, mode, chosen, where)

    labels = {**pairing.meta(), "mode": mode, "heads": chosen}
    with intercepting(model, pairing.subject.start_token or 0, plan):
        yield labels


def attend_substituted(
    expectation: Expectation,
    mode: Mode,
    chosen: dict[int, list[int]],
    where: Tensor | None,
    layer: int,
    attention: Attention,
) -> Tensor:
    if layer not in chosen:
        return attention.output()
    return substituted(expectation, layer, mode, chosen[layer], where, attention)


def position_mask(positions: Sequence[int] | None, lengths: Tensor, width: int) -> Tensor | None:
    """[B, T] of bool. A row that is too short for a position goes without it."""
    if positions is None:
        return None
    wanted = torch.tensor(list(positions), dtype=torch.int64, device=lengths.device)
    if ((wanted >= width) | (wanted < -width)).any():
        raise AttnfieldError(
            f"positions {list(positions)} do not all fit an input of {width} tokens"
        )
    by_row = torch.where(wanted < 0, wanted + lengths[:, None], wanted)
    return (torch.arange(width, device=lengths.device)[:, None] == by_row[:, None]).any(-1)
