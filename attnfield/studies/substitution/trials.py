"""Many substitutions on the same batches, each run only from its first changed block on."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from attnfield.fields.binding import BoundField
from attnfield.inputs.heads import Choice
from attnfield.inputs.places import Place
from attnfield.inputs.readout import Readout
from attnfield.result import interval_columns
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.metrics import mean_interval
from attnfield.theory.analysis.substitution import MODES, MODES_WITH_MEAN_VALUES, Edit, Substituted
from attnfield.theory.analysis.unseen_values import UnseenValues
from attnfield.theory.core.blocks import intact, run_blocks
from attnfield.theory.core.model import Attention, Model, batch_tokens
from attnfield.theory.core.progress import track

type Trial = Sequence[Choice]


class Scored(Protocol):
    """A batch that knows its places, and how it is scored."""

    indices: list[int]
    """Which P items these are."""
    tokens: Tensor

    @property
    def contrasts(self) -> Tensor: ...

    def marked(self, places: Sequence[Place] | None) -> Tensor: ...

    def read(self, residual: Tensor) -> Sequence[Tensor]:
        """Some measures, each [P], from the last block's output."""


@torch.no_grad()
def run_trials(bound: BoundField, batches: Iterable[Scored], trials: Sequence[Trial]) -> np.ndarray:
    """[measures, 1 + trials, items], with the intact model first."""
    choices = [*trial for trial in trials]
    last = max((*choice.heads for choice in choices), default=0)
    unseen = UnseenValues(bound.model, bound.mean_field, last)
    with_values = any(choice.mode in MODES_WITH_MEAN_VALUES for choice in choices)
    found, indices = [], []
    for batch in batches:
        expectation = Expectation(bound.model, bound.mean_field, batch.tokens, unseen, with_values)
        found.append(_on_batch(expectation, batch, trials).double().cpu().numpy())
        indices += batch.indices
    return np.concatenate(found, axis=2)[..., np.argsort(indices)]


def on_prompts(readout: Readout, trials: Sequence[Trial]) -> np.ndarray:
    """The metric and the loss, [2, 1 + trials, prompts]."""
    choices = [*trial for trial in trials]
    for places in {tuple(choice.places) for choice in choices if choice.places}:
        readout.require_places(places)
    if any(choice.mode == "contrast" for choice in choices):
        readout.require_contrasts()
    batches = readout.batches(batch_tokens(readout.bound.model), "Substituting")
    return run_trials(readout.bound, batches, trials)


def _on_batch(expectation: Expectation, batch: Scored, trials: Sequence[Trial]) -> Tensor:
    model, tokens, depth = expectation.model, batch.tokens, expectation.field.architecture.layers
    marked = cache(batch.marked)
    edits = [
        [Edit(mode, heads, places and marked(tuple(places))) for mode, heads, places in trial]  # type: ignore[arg-type]
        for trial in trials
    ]
    needs_contrast = any(choice.mode == "contrast" for trial in trials for choice in trial)
    contrast = _head_outputs(model, batch.contrasts) if needs_contrast else ()
    firsts = [min((*one.heads for one in trial), default=depth) for trial in trials]
    clean, reached = model.embed(tokens), 0
    found = [torch.stack(list(batch.read(run_blocks(model, tokens, residual=clean))))]
    found *= 1 + len(trials)
    order = [n for n in sorted(range(len(trials)), key=firsts.__getitem__) if firsts[n] < depth]
    for n in track(order, "Heads" if len(trials) > len(MODES) else None):
        clean = run_blocks(model, tokens, intact, range(reached, firsts[n]), clean)
        reached = firsts[n]
        attend = Substituted(expectation, edits[n], contrast=contrast)
        residual = run_blocks(model, tokens, attend, range(reached, depth), clean)
        found[1 + n] = torch.stack(list(batch.read(residual)))
    return torch.stack(found, 1)


def _head_outputs(model: Model, tokens: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []

    def keep(layer: int, attention: Attention) -> Tensor:
        outputs.append(attention.output())
        return outputs[-1]

    run_blocks(model, tokens, keep)
    return outputs


def mean_columns(
    tables: dict[str, np.ndarray],
    documents: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> list[dict[str, float]]:
    """A row for each trial, with the mean and interval of each of `tables`, [trials, items]."""
    intervals = {name: mean_interval(table, documents, weights) for name, table in tables.items()}
    return [
        {k: v for name in tables for k, v in interval_columns(name, intervals[name], row).items()}
        for row in range(len(next(iter(tables.values()))))
    ]
