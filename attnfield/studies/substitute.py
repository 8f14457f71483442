"""Run a user's model with heads replaced by their mean field."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from attnfield.heads import Heads, chosen_heads
from attnfield.pairing import FieldLike, pair
from attnfield.theory.blocks import AttendByLayer
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.expectation import Expectation
from attnfield.theory.substitution import Mode, position_mask, require_mode, substituted
from attnfield.theory.unseen_values import UnseenValues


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
    unseen = UnseenValues(pairing.model, pairing.mean_field, max(chosen, default=0))

    def plan(tokens: Tensor, lengths: Tensor) -> AttendByLayer:
        expectation = Expectation(pairing.model, pairing.mean_field, tokens, unseen)
        where = position_mask(positions, lengths, tokens.shape[1])
        return partial(substituted, expectation, mode, chosen, where)

    labels = {**pairing.meta(), "mode": mode, "heads": chosen}
    with intercepting(model, pairing.subject.start_token or 0, plan):
        yield labels
