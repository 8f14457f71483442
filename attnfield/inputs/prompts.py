"""Prompts of unequal length as a model reads them, and their batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from transformers import BatchEncoding

from attnfield.corpus.conversations import Conversation, conversation_ids
from attnfield.corpus.documents import TokenIds
from attnfield.fields.binding import BoundField, FieldLike, bind
from attnfield.inputs.ids import checked_row, holds_ids, id_rows, padded
from attnfield.inputs.places import LAST, Locator, Place, Spelling
from attnfield.inputs.prompt_rows import EXTRAS, Answer, Body, PromptRow, Prompts
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Model, batch_tokens
from attnfield.theory.core.progress import track
from attnfield.theory.core.windows import PADDING

type Continuation = tuple[int, ...]


class Prompt(NamedTuple):
    ids: np.ndarray
    """[T], from the start token on."""
    marked: Sequence[int]
    """The positions that are measured."""


@dataclass(frozen=True)
class Example:
    """A prompt with all that a user may say about it."""

    origin: str
    ids: np.ndarray
    locator: Locator
    answer: Sequence[Continuation] = ()
    wrong: Sequence[Continuation] = ()
    listed: bool = False
    contrast: np.ndarray | None = None
    given: Mapping[str, Any] = field(default_factory=dict)

    def find(self, places: Sequence[Place] | None) -> Sequence[int]:
        """The positions of `places`, by default all. The start token has nothing to score."""
        first = self.locator.first
        if places is None:
            return range(first, len(self.ids))
        try:
            found = [position for position in self.locator.find(places) if position >= first]
        except AttnfieldError as error:
            raise AttnfieldError(f"{self.origin}: {error}") from None
        if not found:
            raise AttnfieldError(
                f"{self.origin}: there is nothing to score at these positions, which hold no "
                "token of the text (position 0 is the start token)"
            )
        return found

    def at(self, places: Sequence[Place] | None) -> Prompt:
        return Prompt(self.ids, self.find(places))

    def place_names(self, width: int) -> list[str]:
        """One name for each of `width` positions, so that a table by place adds up."""
        length, first = len(self.ids), self.locator.first
        names: list[list[str]] = [[] for _ in range(length)]
        for name, positions in self.locator.named.items():
            for position in positions:
                names[position].append(name)
        unnamed = ["start"] * first + ["other"] * (length - first - 1) + [LAST]
        joined = ["+".join(some) or plain for some, plain in zip(names, unnamed, strict=True)]
        return joined + ["answer"] * (width - length)


class Batch(NamedTuple):
    indices: list[int]
    """Which prompts these are."""
    tokens: Tensor
    """[B, T], padded on the right, where a causal model's real tokens cannot see."""
    marked: Tensor
    """[B, T] of bool."""


def checked_prompts(given: Any) -> Any:
    """Token ids as they are, and anything else as `Prompts`, which needs no model."""
    is_row = isinstance(given, Mapping) and any(name in given for name in EXTRAS)
    is_ready = isinstance(given, Prompts) or (holds_ids(given) and not is_row)
    return given if is_ready else Prompts(given)


def read_examples(bound: BoundField, given: Any) -> list[Example]:
    """From whatever `Prompts` takes, windows of ids, or a tokenizer's output."""
    given = checked_prompts(given)
    if not isinstance(given, Prompts):
        return examples_of(bound, id_rows(given, bound.source))
    rows, reader = given.parsed, _Reader(bound)
    bodies = reader.ids([row.body for row in rows])
    contrasts = iter(reader.ids([row.contrast for row in rows if row.contrast is not None]))
    return [
        reader.example(row, ids, None if row.contrast is None else next(contrasts))
        for row, ids in zip(rows, bodies, strict=True)
    ]


def examples_of(bound: BoundField, rows: Sequence[np.ndarray]) -> list[Example]:
    """Bare token ids as prompts."""
    reader = _Reader(bound)
    return [
        Example(f"prompt {number}", ids, reader.locator(f"prompt {number}", ids, {}))
        for number, ids in enumerate(rows, 1)
    ]


class _Reader:
    def __init__(self, bound: BoundField):
        self.bound, self.shape = bound, bound.field.mean_field.architecture
        self.spelling = Spelling(partial(attrgetter("tokenizer.source"), bound))
        self._answers: dict[Answer, Continuation] = {}

    def ids(self, bodies: list[Body]) -> list[np.ndarray]:
        bound, start = self.bound, self.shape.start_token or 0
        texts = [body for body in bodies if isinstance(body, str)]
        talks = [body for body in bodies if isinstance(body, Conversation)]
        of_texts = iter(bound.tokenizer.prompts(texts, start) if texts else ())
        of_talks = iter(
            conversation_ids(bound.tokenizer, talks, start, prompt=True) if talks else ()
        )
        return [
            checked_row(body, bound.source)
            if isinstance(body, TokenIds)
            else next(of_texts if isinstance(body, str) else of_talks)
            for body in bodies
        ]

    def locator(self, origin: str, ids: np.ndarray, at: Mapping[str, list[Place]]) -> Locator:
        first = int(self.shape.start_token is not None)
        try:
            if len(ids) <= first:
                raise AttnfieldError("the text is empty")
            return Locator(ids, first, self.spelling, at)
        except AttnfieldError as error:
            raise AttnfieldError(f"{origin}: {error}") from None

    def example(self, row: PromptRow, ids: np.ndarray, contrast: np.ndarray | None) -> Example:
        if contrast is not None and len(contrast) != len(ids):
            raise AttnfieldError(
                f"{row.origin}: the prompt has {len(ids)} tokens and its contrast "
                f"{len(contrast)}, but they must be equally long"
            )
        answer, wrong = (self._continuations(row.origin, side) for side in (row.answer, row.wrong))
        if set(answer) & set(wrong):
            raise AttnfieldError(f"{row.origin}: the same tokens are both 'answer' and 'wrong'")
        locator = self.locator(row.origin, ids, row.at)
        return Example(row.origin, ids, locator, answer, wrong, row.listed, contrast, row.given)

    def _continuations(self, origin: str, answers: list[Answer]) -> list[Continuation]:
        """One that another begins is left out, since that other's probability includes it."""
        for answer in answers:
            if answer not in self._answers:
                ids = (
                    [answer]
                    if isinstance(answer, int)
                    else self.bound.tokenizer.continuation(answer)
                )
                if not ids or not 0 <= min(ids) <= max(ids) < self.shape.vocabulary:
                    raise AttnfieldError(f"{origin}: {answer!r} is no token of this model")
                self._answers[answer] = tuple(ids)
        found = dict.fromkeys(self._answers[answer] for answer in answers)
        return [ids for ids in found if not any(ids[:n] in found for n in range(1, len(ids)))]


def model_inputs(prompts: Prompts, field: FieldLike, side: str, **options: Any) -> Any:
    if side not in ("left", "right"):
        raise AttnfieldError(f"padding_side is 'left' or 'right', not {side!r}")
    bound = bind(field, **options)
    rows = [torch.tensor(example.ids) for example in read_examples(bound, prompts)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, PADDING, side)
    real, start = ids != PADDING, bound.source.start_token or 0
    return BatchEncoding({"input_ids": ids.where(real, start), "attention_mask": real.long()})


def prompts_meta(bound: BoundField, prompts: Sequence[Prompt | Example]) -> dict[str, Any]:
    """The labels of a result on these prompts."""
    joined = np.concatenate([prompts[0].ids[:1], *(prompt.ids[1:] for prompt in prompts)])
    return {**bound.meta(joined[None]), "prompts": len(prompts)}


def like_lengths(
    model: Model, lengths: Sequence[int], tokens: int, rows: Sequence[int] | None = None
) -> list[list[int]]:
    """Indices in groups of like length and about so many `tokens`, longest first.

    Args:
        model: if padding could change its results, the lengths in a group are equal.
        lengths: of each item.
        tokens: in a group, with its padding.
        rows: how many rows each item takes, if not one.
    """
    groups: list[list[int]] = []
    longest = taken = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        needed = rows[index] if rows else 1
        shortest = (3 * longest - 8) / 4 if model.may_pad else longest
        if not groups or (taken + needed) * longest > tokens or lengths[index] < shortest:
            groups.append([])
            longest, taken = lengths[index], 0
        groups[-1].append(index)
        taken += needed
    return groups


def stacked(prompts: Sequence[Prompt], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids [B, T], filled up with padding, and the marks [B, T] of bool."""
    tokens = padded([prompt.ids for prompt in prompts])
    marked = np.zeros(tokens.shape, bool)
    for row, prompt in enumerate(prompts):
        marked[row, list(prompt.marked)] = True
    return torch.from_numpy(tokens).to(device), torch.from_numpy(marked).to(device)


def prompt_batches(
    model: Model, prompts: Sequence[Prompt], label: str | None = None
) -> Iterator[Batch]:
    """Prompts of like length together, longest first."""
    lengths = [len(prompt.ids) for prompt in prompts]
    for group in track(like_lengths(model, lengths, batch_tokens(model)), label):
        yield Batch(group, *stacked([prompts[index] for index in group], model.device))


@torch.no_grad()
def mean_losses(bound: BoundField, prompts: list[Prompt]) -> np.ndarray:
    """Each prompt's mean loss on the tokens that follow its marked positions."""
    decoder, means = bound.decoder, np.empty(len(prompts))
    for indices, tokens, marked in prompt_batches(decoder, prompts):
        means[indices] = batch_losses(bound, tokens, marked, run_blocks(decoder, tokens))
    return means


def batch_losses(bound: BoundField, tokens: Tensor, marked: Tensor, output: Tensor) -> list[float]:
    """`mean_losses` of one batch, from the last block's `output` [B, T, w]."""
    losses = bound.decoder.losses(output[marked], tokens.roll(-1, 1)[marked])
    return [part.mean().item() for part in losses.split(marked.sum(1).tolist())]
