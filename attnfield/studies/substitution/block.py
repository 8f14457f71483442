"""Run a user's model with heads replaced by their mean field."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnfield.fields.binding import BoundField, FieldLike, bind
from attnfield.inputs.heads import Choice, Group, Heads, as_groups, choose
from attnfield.inputs.places import GENERATED, Locator, Place, Positions, Spelling
from attnfield.inputs.prompts import read_examples
from attnfield.runtime.entry import require_own_threads
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.substitution import (
    MODES_WITH_MEAN_VALUES,
    Edit,
    Mode,
    Substituted,
    require_mode,
)
from attnfield.theory.analysis.unseen_values import UnseenValues
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.windows import PADDING
lazy from attnfield.simulator.pretrained.call_layout import CallLayout
lazy from attnfield.simulator.pretrained.intercept import Interception

_REMEMBERED_PROMPTS = 4096


@contextmanager
def substitute(
    model: Any,
    field: FieldLike,
    heads: Heads | Group | Iterable[Group] = None,
    *,
    but: Heads = None,
    mode: Mode = "context",
    positions: Positions = None,
    prompts: Any = None,
    allow_other_weights: bool = False,
) -> Iterator[dict[str, Any]]:
    """Inside the block, calls to `model` run with heads replaced. It is restored on the way out.

    Args:
        model: a loaded transformers model, which may be wrapped or compiled.
        field: a field of that model, or its path.
        heads: each is (layer, head), "5.1", a whole layer, or a result's row. By default all. Or
            several `Group`s, each with its own mode and positions.
        but: heads to leave as they are.
        mode: a head's output becomes Â @ v̄ ("context"), Â @ v ("pattern"), A @ v̄ ("values"),
            K @ v̄ ("corpus"), its "mean" over text, or "zero".
        positions: by default all. Each is an index, with the start token as 0 and a prompt's last
            token as -1, the name of a place, a piece of the text, "prompt" or "generated".
        prompts: `Prompts` that name places. A row is matched to one by its tokens.
        allow_other_weights: accept a model that the field was not fitted on.

    Yields:
        The labels of the run.

    Examples:
        >>> from transformers import AutoModelForCausalLM
        >>> model = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m").float()
        >>> inputs = field.tokenize("The cat sat on the")
        >>> with af.substitute(model, field, heads=["3.0", "3.1"]):
        ...     replaced = model(**inputs).logits
        >>> replaced.allclose(model(**inputs).logits)
        False
    """
    if not isinstance(model, torch.nn.Module):
        raise AttnfieldError("substitute takes a loaded transformers model, and then the field")
    require_own_threads()
    groups = as_groups(heads, but)
    for group in groups:
        require_mode(group.mode or mode)
    bound = bind(field, model=model, allow_other_weights=allow_other_weights)
    choices = [choose(bound.mean_field, group, mode, positions) for group in groups]
    plan = _Plan(bound, choices, prompts)
    described = [{"mode": choice.mode, "heads": choice.heads} for choice in choices]
    labels = {**bound.meta(), **(described[0] if len(choices) == 1 else {"groups": described})}
    with Interception(model, bound.source.start_token or 0, plan.layers, plan).installed():
        yield labels
    if plan.found_places is False:
        raise AttnfieldError(
            "no head was replaced: no call of the model had a token of text at these positions"
        )


class _Plan:
    """Turns the choices into edits of one call."""

    def __init__(self, bound: BoundField, choices: list[Choice], prompts: Any):
        self.bound, self.choices = bound, [choice for choice in choices if choice.heads]
        self.layers = {*choice.heads for choice in choices}
        self.found_places: bool | None = None
        """Whether any call had a position to replace, or might have gone on to one."""
        self._unseen = UnseenValues(bound.model, bound.mean_field, max(self.layers, default=0))
        self._spelling = Spelling(lambda: bound.tokenizer.source)
        examples = [] if prompts is None else read_examples(bound, prompts)
        self._named = {tuple(one.ids.tolist()): one.locator.named for one in examples}
        self._names = {*named for named in self._named.values()}
        self._located = lru_cache(_REMEMBERED_PROMPTS)(self._locate)

    def __call__(self, layout: CallLayout) -> Substituted | None:
        edits = []
        for mode, heads, places in self.choices:
            where = None if places is None else layout.of_queries(self._marks(layout, places))
            if where is None or where.any():
                edits.append(Edit(mode, heads, None if where is None else where.to(layout.device)))
        if self.choices:
            self.found_places = bool(self.found_places or edits or layout.generating)
        if not edits:
            return None
        with_values = any(edit.mode in MODES_WITH_MEAN_VALUES for edit in edits)
        model, field = self.bound.model, self.bound.mean_field
        tokens = layout.tokens.to(model.device)
        expectation = Expectation(model, field, tokens, self._unseen, with_values)
        return Substituted(expectation, edits, layout.queries)

    def _marks(self, layout: CallLayout, places: Sequence[Place]) -> Tensor:
        """[W, T] of bool. A row that is too short for an index goes without it."""
        lengths, width = layout.prompt_lengths, layout.tokens.shape[1]
        indices = [place for place in places if isinstance(place, int)]
        if layout.unfinished and not all(
            place >= 0 if isinstance(place, int) else place in (GENERATED, "prompt")
            for place in places
        ):
            raise AttnfieldError(
                "these positions are found in the whole prompt: leave out prefill_chunk_size"
            )
        if not layout.generating:
            require_indices(indices, width)
        marks = index_marks(indices, lengths, width)
        if GENERATED in places:
            marks |= torch.arange(width) >= lengths[:, None]
        if others := tuple(p for p in places if not isinstance(p, int) and p != GENERATED):
            for row, ids, length in zip(
                marks, layout.tokens.tolist(), lengths.tolist(), strict=True
            ):
                row[self._located(tuple(ids[:length]), others)] = True
        marks[:, 0] = False
        return marks & (layout.tokens != PADDING)

    def _locate(self, ids: tuple[int, ...], places: tuple[Place, ...]) -> list[int]:
        locator = Locator(ids, 1, self._spelling, {})
        if wanted := self._names.intersection(places):
            begun = (ids[:length] for length in range(len(ids), 0, -1))
            locator.named = next((self._named[key] for key in begun if key in self._named), {})
            if lacking := wanted - set(locator.named):
                raise AttnfieldError(
                    f"a row is not one of the prompts that have the place {lacking.pop()!r}"
                )
        return locator.find(places)


def require_indices(indices: list[int], width: int) -> None:
    if not all(-width <= index < width for index in indices):
        raise AttnfieldError(
            f"positions {limits.abridged(indices)} do not all fit an input of {width} tokens"
        )


def index_marks(indices: list[int], lengths: Tensor, width: int) -> Tensor:
    """[B, T] of bool. A negative index counts back from each row's length, [B]."""
    wanted = lengths.new_tensor(indices)
    by_row = torch.where(wanted < 0, wanted + lengths[:, None], wanted)
    by_row = by_row.where((by_row >= 0) & (by_row < width), width)
    marks = lengths.new_zeros(len(lengths), width + 1, dtype=torch.bool)
    return marks.scatter_(1, by_row, True)[:, :width]
