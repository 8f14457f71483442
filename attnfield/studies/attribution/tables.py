"""Effects split by place, by term and by token. Each table adds up to the heads' effects."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from attnfield.inputs.readout import Readout
from attnfield.studies.attribution.effects import (
    BatchEffects,
    EffectPass,
    PromptMeans,
    sum_rows,
)
from attnfield.theory.analysis.metrics import Interval
from attnfield.theory.core.windows import PADDING

TERMS = ("routing", "values")


def with_values(effects: Tensor) -> Tensor:
    """The effect and its routing term, [2, ...] -> those and the values term, [3, ...]."""
    effects = effects.double()
    return torch.cat([effects, effects[:1] - effects[1:]])


def place_sums(batch: BatchEffects) -> Iterator[tuple[str, Tensor]]:
    """Each place that has a chosen position, with its effect and terms, [3, layers, H, P]."""
    effects = with_values(sum_rows(batch.by_query, batch.questions, 3))
    names = np.array([one.place_names(effects.shape[-1]) for one in batch.questions.examples])
    chosen = sum_rows(batch.marked.long(), batch.questions, 0).cpu().numpy() > 0
    for name in dict.fromkeys(names[chosen].tolist()):
        yield name, (effects * torch.from_numpy(names == name).to(effects.device)).sum(-1)


def head_frame(layers: Sequence[int], columns: dict[str, Any]) -> pd.DataFrame:
    """A row for each head and item. A column is [layers, H, items], or a list over the items."""
    shape = next(column.shape for column in columns.values() if isinstance(column, np.ndarray))
    layer, head, item = np.indices(shape).reshape(3, -1)
    flat = {
        name: column.ravel() if isinstance(column, np.ndarray) else pd.Series(column).array[item]
        for name, column in columns.items()
    }
    return pd.DataFrame({"layer": np.array(layers)[layer], "head": head, **flat})


def effect_columns(interval: Interval) -> dict[str, np.ndarray]:
    """From an interval of an effect and its terms, [3, ...]."""
    (effect, *terms), low, high = interval
    named = dict(zip(TERMS, terms, strict=True))
    return {"effect": effect, "effect_low": low[0], "effect_high": high[0], **named}


def by_place(layers: Sequence[int], places: dict[str, PromptMeans]) -> pd.DataFrame:
    intervals = zip(*(means.interval() for means in places.values()), strict=True)
    columns = effect_columns(Interval(*(np.stack(ends, -1) for ends in intervals)))
    return head_frame(layers, {"place": list(places), **columns})


def by_term(layers: Sequence[int], totals: PromptMeans) -> pd.DataFrame:
    ends = (np.moveaxis(end[1:], 0, -1) for end in totals.interval())
    columns = dict(zip(("effect", "effect_low", "effect_high"), ends, strict=True))
    return head_frame(layers, {"term": list(TERMS), **columns})


def by_key(run: EffectPass) -> pd.DataFrame:
    return _by_token_type(run, keys=True)


def by_token(run: EffectPass, prompt: int) -> pd.DataFrame:
    readout = run.readout
    alone = Readout(readout.bound, [readout.examples[prompt]], readout.metric)
    return _by_token_type(replace(run, readout=alone), keys=False)


def _by_token_type(run: EffectPass, keys: bool) -> pd.DataFrame:
    """The mean over prompts by each key's type and place, or by each query's position too."""
    bound = run.readout.bound
    shape = bound.field.mean_field.architecture
    sums: dict[tuple[Any, ...], Any] = defaultdict(float)
    for batch in run.batches(with_keys=keys):
        questions = batch.questions
        found = with_values(batch.by_query if batch.by_key is None else batch.by_key)
        effects = found.permute(3, 4, 0, 1, 2).contiguous().cpu().numpy()
        rows = zip(questions.owners.tolist(), questions.tokens.tolist(), effects, strict=True)
        for (owner, ids, row), marked in zip(rows, batch.marked.tolist(), strict=True):
            ids[0] = ids[0] if shape.start_token is None else shape.vocabulary
            for position, place in enumerate(questions.examples[owner].place_names(len(ids))):
                if ids[position] != PADDING and (keys or marked[position]):
                    sums[0 if keys else position, ids[position], place] += row[position]
    positions, ids, places = zip(*sums, strict=True)
    means = np.stack(list(sums.values()), -1) / len(run.readout.examples)
    columns = {
        **({} if keys else {"position": list(positions)}),
        "token": bound.labels(ids),
        "place": list(places),
        **dict(zip(("effect", *TERMS), means, strict=True)),
    }
    return head_frame(list(bound.mean_field.layers), columns)
