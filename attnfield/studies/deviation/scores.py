"""From prompts to each head's score, its interval and its terms' shares."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from attnfield.fields.binding import BoundField
from attnfield.inputs.prompts import Prompt, prompt_batches
from attnfield.theory.analysis.deviation import batch_energies, output_metrics
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.scores import ScoreSums
from attnfield.theory.analysis.unseen_values import UnseenValues


def score_prompts(
    bound: BoundField,
    prompts: Sequence[Prompt],
    read: Callable[[list[int], Tensor], None] | None = None,
) -> tuple[ScoreSums, np.ndarray]:
    """The sums over all prompts, and each prompt's mean score over heads.

    `read` is given each batch's indices among `prompts`, and the last block's output.
    """
    model, field = bound.model, bound.mean_field
    metrics, unseen = output_metrics(model, field), UnseenValues(model, field)
    sums, means = ScoreSums(field, len(prompts)), np.empty(len(prompts))
    for indices, tokens, marked in prompt_batches(model, prompts, "Measuring deviation"):
        expectation = Expectation(model, field, tokens, unseen)
        found = batch_energies(expectation, metrics, partial(read, indices) if read else None)
        means[indices] = sums.add(indices, tokens, marked, found).mean((0, 1)).cpu()
    return sums, means


def head_rows(bound: BoundField, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    warn_of_missing_intervals(bound)
    columns = score_prompts(bound, prompts)[0].columns()
    tables = {name: table.tolist() for name, table in columns.items()}
    return [
        {"layer": layer, "head": head, **{name: table[row][head] for name, table in tables.items()}}
        for row, layer in enumerate(bound.mean_field.layers)
        for head in range(bound.mean_field.architecture.heads)
    ]


def warn_of_missing_intervals(bound: BoundField) -> None:
    if next(iter(bound.field.mean_field.layers.values())).noise is None:
        logging.getLogger("attnfield").warning(
            "Scores have no interval: this field is of format 1, or kept back only one window. "
            "`attnfield calibrate` measures its baselines anew, on text that was not fitted."
        )


def unseen_tokens(bound: BoundField, prompts: Sequence[Prompt]) -> int:
    """The queries and keys of the marked positions whose type the fit never saw, once each."""
    field = bound.field.mean_field
    unseen = (field.types.row_of_id >= field.types.seen).cpu().numpy()
    first, causal = int(field.types.has_start), field.architecture.causal
    read = (prompt.ids[first : max(prompt.marked) + 1 if causal else None] for prompt in prompts)
    return sum(int(unseen[ids].sum()) for ids in read)
