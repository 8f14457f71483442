"""Running the estimator on a synthetic model, with standard errors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from attnfield.simulator.synthetic.model import SyntheticModel
from attnfield.theory.analysis.deviation import Energies, batch_energies, output_metrics
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.closed_forms.estimation import kernel_standard_error
from attnfield.theory.core.arguments import Floats
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.type_table import count_tokens
from attnfield.theory.core.windows import batches
from attnfield.theory.field.mean_field import MeanField
from attnfield.theory.fitting import estimator
from attnfield.theory.fitting.settings import Settings

SHARDS = 32
BATCH_TOKENS = 1 << 14
EXACT_ROUNDS = 100


class Estimate(NamedTuple):
    """What a simulation measured."""

    value: Floats
    """In the shape of its closed form."""
    standard_error: Floats
    """Of each entry."""
    samples: int
    """The number of independent draws behind the standard error."""


def ratio_estimate(sums: Floats, counts: Floats) -> Estimate:
    """Σ sums / Σ counts over independent draws: [N, S, K] and [N, S] -> [S, K]."""
    error = kernel_standard_error(sums, counts)
    return Estimate(sums.sum(0) / counts.sum(0)[:, None], error, len(sums))


def fit(
    model: SyntheticModel, tokens: np.ndarray, rounds: int = EXACT_ROUNDS, **settings: Any
) -> MeanField:
    """The estimator with one class to a type and no shrinkage. `rounds` affects Â alone."""
    plain: dict[str, Any] = {
        "classes": model.architecture.vocabulary,
        "shrinkage": 0,
        "batch_tokens": BATCH_TOKENS,
    }
    return estimator.estimate(model, tokens, None, Settings(rounds=rounds, **(plain | settings)))


def by_id(field: MeanField, table: torch.Tensor, types: int) -> Floats:
    """A table's rows in order of id, without the start, and zero for a type never seen."""
    rows = field.types.row_of_id[:types].numpy()
    present = rows < min(field.types.seen, len(table))
    ordered = np.zeros((types, *table.shape[1:]))
    ordered[present] = table.numpy()[rows[present]]
    return ordered


def kernel_matrix(field: MeanField, types: int, layer: int = 0, head: int = 0) -> Floats:
    """K [types, types] in order of id. What a row lacks of 1 is on the start token."""
    seen = torch.arange(field.types.seen)
    kernel = field.layers[layer].corpus.matrix(head, seen, seen, field.types)
    return by_id(field, torch.from_numpy(by_id(field, kernel.T, types).T), types)


def kernel_matrices(model: SyntheticModel, tokens: np.ndarray) -> Floats:
    """Every head's `kernel_matrix`, [layers, heads, types, types], without the rest of a fit."""
    shape, count = model.architecture, model.types
    types = estimator.count_types(model, tokens, Settings(classes=shape.vocabulary))
    rows = types.row_of_id[:count]
    present, rows = rows < types.seen, rows.clamp_max(types.seen - 1)
    found = torch.empty(shape.layers, shape.heads, count, count, dtype=model.precision)
    for layer, kernel in enumerate(estimator.corpus_kernels(model, types, tokens, BATCH_TOKENS)):
        for head in range(shape.heads):
            found[layer, head] = kernel.matrix(head, rows, rows, types)
    return found.mul_(present[:, None] & present).numpy()


def measure_kernels(model: SyntheticModel, tokens: np.ndarray, shards: int = SHARDS) -> Estimate:
    """Every head's K, [layers, heads, types, types], with its error from fits to equal shards.

    Args:
        model: the one to measure.
        tokens: its windows, [windows, T].
        shards: how many.
    """
    shape, types = model.architecture, model.types
    if len(tokens) < shards:
        raise AttnfieldError(f"windows must be at least {shards}, not {len(tokens)}")
    masses, counts = [], []
    for shard in np.array_split(tokens, shards):
        kernels = kernel_matrices(model, shard).reshape(-1, types, types)
        counts.append(
            count_tokens(shard, shape.vocabulary, shape.start_token is not None)[:types].numpy()
        )
        masses.append(np.hstack(list(kernels)) * counts[-1][:, None])
    if not (totals := np.sum(counts, axis=0)).all():
        raise AttnfieldError(f"windows are too few: type {totals.argmin()} never occurs")
    value, error = (
        table.reshape(types, shape.layers, shape.heads, types).transpose(1, 2, 0, 3)
        for table in ratio_estimate(np.array(masses), np.array(counts))[:2]
    )
    return Estimate(value, error, shards)


def expectations(
    model: SyntheticModel, field: MeanField, tokens: np.ndarray
) -> Iterator[Expectation]:
    return (Expectation(model, field, batch) for batch in batches(tokens, BATCH_TOKENS))


def measure_energies(model: SyntheticModel, field: MeanField, tokens: np.ndarray) -> Energies:
    """The deviation's energies, averaged over each window's text, [layers, heads, windows]."""
    metrics, first = output_metrics(model, field), int(field.types.has_start)
    found = [
        torch.stack(batch_energies(expectation, metrics))[..., first:].mean(-1)
        for expectation in expectations(model, field, tokens)
    ]
    return Energies(*torch.cat(found, dim=-1))
