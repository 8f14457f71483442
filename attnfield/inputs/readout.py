"""The metric of a prompt: a number read from what the model says after it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfield import defaults
from attnfield.fields.binding import BoundField
from attnfield.inputs.places import Place
from attnfield.inputs.prompts import Continuation, Example, Prompt, like_lengths, stacked
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Model
from attnfield.theory.core.progress import track
from attnfield.theory.core.windows import PADDING

type Metric = str | Callable[..., Tensor] | None
"""One of `defaults.METRICS`, or a function of the last position's logits [B, V] that gives [B]. If
it has a second parameter, that gets the B prompts' rows."""
LOGIT_DIFFERENCE, PROBABILITY_DIFFERENCE, LOG_PROBABILITY, TOP_TOKEN = defaults.METRICS
_NEEDS = {
    LOGIT_DIFFERENCE: ("answer", "wrong"),
    PROBABILITY_DIFFERENCE: ("answer", "wrong"),
    LOG_PROBABILITY: ("answer",),
    TOP_TOKEN: (),
}


class Reading(NamedTuple):
    """Each [P], for a batch's P prompts."""

    metric: Tensor
    loss: Tensor
    """-log P(answer), or that of the intact model's top token for a metric that uses no answer."""


def require_metric(metric: Metric) -> None:
    if not (metric is None or callable(metric) or metric in defaults.METRICS):
        raise AttnfieldError(
            f"--metric is one of {', '.join(defaults.METRICS)}, or in Python a function of the "
            f"logits, not {metric!r}"
        )


class Readout:
    """A metric on some prompts. A synthetic model's last residual stands in for its logits."""

    def __init__(self, bound: BoundField, examples: Sequence[Example], metric: Metric):
        self.bound, self.examples = bound, examples
        self.metric = _default_metric(examples) if metric is None else metric
        self.sides = () if callable(self.metric) else _NEEDS[self.metric]
        for example in examples:
            if lacking := [side for side in self.sides if not getattr(example, side)]:
                raise AttnfieldError(
                    f"{example.origin}: the metric {self.metric} needs its {lacking[0]!r}"
                )
        self._stems = [_stems(self.candidates(example)) for example in examples]
        self._lengths = [
            len(example.ids) + max(map(len, stems))
            for example, stems in zip(examples, self._stems, strict=True)
        ]
        bound.field.mean_field.require_length(max(self._lengths))
        for example, stems in zip(examples, self._stems, strict=True):
            if stems[0] and bound.source.is_pretrained and not bound.model.may_pad:
                _require_no_look_ahead(bound.model, example, stems[0])
                break

    @property
    def name(self) -> str:
        metric = self.metric
        return metric if isinstance(metric, str) else getattr(metric, "__name__", "custom")

    def require_places(self, places: Sequence[Place] | None) -> None:
        """Refuse a place that some prompt lacks, before any work is done."""
        for example in self.examples:
            example.find(places)

    def require_contrasts(self) -> None:
        for example in self.examples:
            if example.contrast is None:
                raise AttnfieldError(f"{example.origin}: it needs a 'contrast', as all prompts do")

    def candidates(self, example: Example) -> list[Continuation]:
        return [*getattr(example, side) for side in self.sides]

    def batches(self, tokens: int, label: str | None = None) -> Iterator[Questions]:
        """Batches of about so many `tokens`."""
        rows = list(map(len, self._stems))
        for group in track(like_lengths(self.bound.model, self._lengths, tokens, rows), label):
            yield Questions(self, group, [self._stems[index] for index in group])

    def logits(self, residual: Tensor) -> Tensor:
        if callable(self.metric) and not self.bound.source.is_pretrained:
            return residual
        return self.bound.decoder.logits(residual)


def _default_metric(examples: Sequence[Example]) -> str:
    if any(example.wrong for example in examples):
        listed = any(example.listed for example in examples)
        return PROBABILITY_DIFFERENCE if listed else LOGIT_DIFFERENCE
    return LOG_PROBABILITY if any(example.answer for example in examples) else TOP_TOKEN


def _stems(candidates: list[Continuation]) -> list[Continuation]:
    """The fewest continuations after which every token of every candidate has been predicted."""
    stems = dict.fromkeys(ids[:-1] for ids in candidates)
    begun = {stem[:length] for stem in stems for length in range(len(stem))}
    return [stem for stem in stems if stem not in begun] or [()]


@torch.no_grad()
def _require_no_look_ahead(model: Model, example: Example, stem: Continuation) -> None:
    """An answer's tokens run after the prompt, where a hook that counts from the end would move."""
    row = torch.tensor(np.append(example.ids, stem)[None], device=model.device)
    end = len(example.ids)
    alone, followed = (run_blocks(model, ids)[0, end - 1] for ids in (row[:, :end], row))
    if (alone - followed).norm() > torch.finfo(alone.dtype).eps ** 0.5 * alone.norm():
        raise AttnfieldError(
            f"{example.origin}: an answer has several tokens, and a hook or patch gives the prompt "
            "another result when they follow it. Count its positions from the start, or use "
            "answers of one token"
        )


class Questions:
    """A batch of P prompts in R rows. Answers of several tokens may need a row each."""

    def __init__(self, readout: Readout, indices: list[int], stems: list[list[Continuation]]):
        self.readout, self.indices = readout, indices
        self.examples = [readout.examples[index] for index in indices]
        self._rows = [(owner, stem) for owner, some in enumerate(stems) for stem in some]
        self._device = readout.bound.model.device
        self.tokens = self._with_stems([example.ids for example in self.examples])
        """[R, T]"""
        self.owners = self._tensor([owner for owner, _ in self._rows])
        """[R], the prompt of each row."""
        self.first_rows = self._tensor(np.cumsum([0, *map(len, stems[:-1])]))
        """[P]"""
        self.lengths = self._tensor([len(example.ids) for example in self.examples])
        """[P], without the answers."""
        self._top: Tensor | None = None

    @property
    def contrasts(self) -> Tensor:
        """[R, T]"""
        return self._with_stems([example.contrast for example in self.examples])

    def marked(self, places: Sequence[Place] | None) -> Tensor:
        """[R, T] of bool. With no places, all but the start token, the answers' tokens included."""
        if places is None:
            marks = self.tokens != PADDING
            marks[:, : self.examples[0].locator.first] = False
            return marks
        found = [example.at(places) for example in self.examples]
        marks = stacked(found, self._device)[1][self.owners]
        return torch.nn.functional.pad(marks, (0, self.tokens.shape[1] - marks.shape[1]))

    def read(self, residual: Tensor) -> Reading:
        """From the last block's output [R, T, w]. The first call must be of the intact model."""
        metric, count = self.readout.metric, len(self.examples)
        rows, positions, *steps = self._sites
        logits = self.readout.logits(
            residual[rows.to(residual.device), positions.to(residual.device)]
        )
        logits = logits.to(self._device)
        if self.readout.sides:
            right, *wrong = _log_probabilities(logits.log_softmax(-1), *steps)
        else:
            self._top = logits.argmax(-1, keepdim=True) if self._top is None else self._top
            right, wrong = logits.log_softmax(-1).gather(1, self._top)[:, 0], []
        if callable(metric):
            values = _custom(metric, logits[:count], self.examples)
        elif metric == PROBABILITY_DIFFERENCE:
            values = right.exp() - wrong[0].exp()
        else:
            values = right - wrong[0] if wrong else right
        return Reading(values, -right.detach())

    @cached_property
    def _sites(self) -> tuple[Tensor, ...]:
        """The rows and positions [N] at which logits are read, the prompts' ends first. Then for
        each token of each candidate its site and its id, [sides, P, candidates, tokens]."""
        sites: dict[tuple[int, Continuation], tuple[int, int, int]] = {}
        ends = [len(example.ids) - 1 for example in self.examples]
        for length in range(1 + max(len(stem) for _, stem in self._rows)):
            for row, (owner, stem) in enumerate(self._rows):
                sites.setdefault((owner, stem[:length]), (len(sites), row, ends[owner] + length))
        lists = [[getattr(one, side) for one in self.examples] for side in self.readout.sides]
        most = max((len(some) for side in lists for some in side), default=0)
        longest = max((len(ids) for side in lists for some in side for ids in some), default=0)
        steps = np.full((2, len(lists), len(ends), most, longest), -1)
        for side, by_prompt in enumerate(lists):
            for owner, some in enumerate(by_prompt):
                for number, ids in enumerate(some):
                    at = [sites[owner, ids[:length]][0] for length in range(len(ids))]
                    steps[:, side, owner, number, : len(ids)] = at, ids
        _, rows, positions = zip(*sites.values(), strict=True)
        return tuple(map(self._tensor, (rows, positions, *steps)))

    def _with_stems(self, bodies: list) -> Tensor:
        rows = [Prompt(np.append(bodies[owner], stem), ()) for owner, stem in self._rows]
        return stacked(rows, self._device)[0]

    def _tensor(self, numbers: object) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)


def _log_probabilities(by_site: Tensor, sites: Tensor, ids: Tensor) -> Tensor:
    """log Σ_candidates Π_tokens P(token), [N, V] -> [sides, P]. An index of -1 is a gap."""
    by_candidate = by_site[sites, ids].where(ids >= 0, 0).sum(-1)
    return by_candidate.where(ids[..., 0] >= 0, -torch.inf).logsumexp(-1)


def _custom(metric: Callable[..., Tensor], logits: Tensor, examples: list[Example]) -> Tensor:
    needed = [
        parameter
        for parameter in inspect.signature(metric).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    values = metric(logits, [one.given for one in examples]) if len(needed) > 1 else metric(logits)
    if not isinstance(values, Tensor) or values.shape != logits.shape[:1]:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(type(values))
        raise AttnfieldError(
            f"the metric must turn logits {list(logits.shape)} into a tensor with one number for "
            f"each of the {len(logits)} prompts, but gave {found}"
        )
    return values
