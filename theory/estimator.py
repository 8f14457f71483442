"""The estimator: count the types, run the model, then fit the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from attnfield.theory import context_fit, controls
from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.baseline import measure_baselines
from attnfield.theory.classes import DEFAULT_TABLE_BUDGET, assign_classes, default_class_count
from attnfield.theory.context_kernel import ContextKernel
from attnfield.theory.corpus_kernel import CorpusKernel, ratio
from attnfield.theory.corpus_sums import CorpusSums
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.mean_field import Controls, LayerField, MeanField, map_tensors
from attnfield.theory.model import Architecture, Model
from attnfield.theory.progress import track
from attnfield.theory.shard import Shard
from attnfield.theory.type_table import TypeTable, count_tokens
from attnfield.theory.windows import Rows, Windows, batch_tokens, batches

ALONE = Shard()


@dataclass(frozen=True)
class Settings:
    """The estimator's choices. None means the default that the corpus and the model suggest."""

    classes: int | Sequence[int] | None = None
    """A number of classes, or the class of every token id."""
    table_budget: float = DEFAULT_TABLE_BUDGET
    """Bytes that the class tables may take when `classes` is None."""
    context_kernel: Literal["max-entropy", "pair-mean"] = "max-entropy"
    rounds: int | None = None
    shrinkage: float = 0.05
    layers: Sequence[int] | None = None
    batch_tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("classes", "rounds", "batch_tokens", "table_budget"):
            value = getattr(self, name)
            if isinstance(value, int | float) and not value >= 1:
                raise AttnfieldError(f"{name} must be at least 1, not {value}")
        if not 0 <= self.shrinkage < float("inf"):
            raise AttnfieldError(f"shrinkage must be 0 or more, not {self.shrinkage}")
        if self.context_kernel not in ("max-entropy", "pair-mean"):
            raise AttnfieldError(
                f"context_kernel must be max-entropy or pair-mean, not {self.context_kernel!r}"
            )

    def fitted_layers(self, shape: Architecture) -> list[int]:
        layers = np.unique(range(shape.layers) if self.layers is None else self.layers).tolist()
        if not layers or layers[0] < 0 or layers[-1] >= shape.layers:
            raise AttnfieldError(f"layers must be among 0 to {shape.layers - 1}, not {layers}")
        return layers

    def scaling_rounds(self, shape: Architecture, windows: Windows) -> int:
        heads = shape.heads * len(self.fitted_layers(shape))
        cheap = heads * len(windows) * windows.shape[1] ** 2 <= context_fit.CHEAP_WEIGHTS
        return self.rounds or (context_fit.CONVERGED_ROUNDS if cheap else 1)


def estimate(
    model: Model, windows: Windows, kept_back: Windows | None = None, **settings: object
) -> MeanField:
    """The three stages in one call. Without `kept_back` windows, the baselines are NaN."""
    chosen = Settings(**settings)  # type: ignore[arg-type]
    sums = start_sums(model, count_types(model, windows, chosen), windows, chosen)
    add_windows(sums, windows, chosen)
    return finish(sums, windows, kept_back, chosen)


@torch.no_grad()
def corpus_kernels(
    model: Model, types: TypeTable, windows: Windows, tokens_per_batch: int
) -> list[CorpusKernel]:
    """Each layer's K and nothing else, for when means and Â would be wasted work."""
    shape, device = model.architecture, model.device
    sizes = shape.heads, types.seen, types.class_count, windows.shape[1]
    layers = [AttentionSums.zeros(*sizes, device) for _ in range(shape.layers)]
    for batch in batches(windows, tokens_per_batch):
        tokens = batch.to(device)
        labels, residual = types.labels(tokens, shape.causal), model.embed(tokens)
        for layer, sums in enumerate(layers):
            residual = model.block(layer, residual, tokens, partial(sums.record, labels))
    return [CorpusKernel.from_sums(sums, types, types.counts, model.precision) for sums in layers]


def count_types(model: Model, windows: Windows, settings: Settings) -> TypeTable:
    """Stage one: count the types and fix the classes."""
    shape = model.architecture
    has_start = shape.start_token is not None
    counts = count_tokens(windows, shape.vocabulary, has_start)
    wanted = settings.classes
    if wanted is None:
        heads = shape.heads * len(settings.fitted_layers(shape))
        wanted = default_class_count(int(counts.sum()), heads, settings.table_budget)
    if isinstance(wanted, int | np.integer):
        classes = assign_classes(counts, model.token_embeddings(), int(wanted), settings.seed)
    else:
        classes = torch.as_tensor(wanted, dtype=torch.int64)
        if classes.shape != counts.shape or classes.min() < 0:
            raise AttnfieldError(f"classes must hold a number from 0 for each of {len(counts)} ids")
    return TypeTable.build(counts, classes, len(windows) * has_start)


def start_sums(model: Model, types: TypeTable, windows: Windows, settings: Settings) -> CorpusSums:
    return CorpusSums(model, types, windows.shape[1], settings.fitted_layers(model.architecture))


def add_windows(
    sums: CorpusSums,
    windows: Windows,
    settings: Settings,
    after_batch: Callable[[], None] = lambda: None,
) -> None:
    """Stage two: run the model on the windows that `sums` does not hold yet."""
    remaining = Rows(windows, int(sums.windows_added), len(windows))
    size = settings.batch_tokens or batch_tokens(sums.model.device)
    for tokens in batches(remaining, size, "Measuring attention"):
        sums.add(tokens)
        after_batch()


@torch.no_grad()
def finish(
    sums: CorpusSums,
    windows: Windows,
    kept_back: Windows | None,
    settings: Settings,
    shard: Shard = ALONE,
) -> MeanField:
    """Stage three. `sums` is used up: each layer's tables are freed as its kernels are made."""
    model = sums.model
    sums.merge(shard)
    types = map_tensors(sums.types, lambda tensor: tensor.to(model.device))
    centroids = torch.stack([means.result() for means in sums.centroids])
    sums.centroids.clear()
    if not centroids[-1].isfinite().all():
        raise AttnfieldError(
            "the model's activations are not finite: check its weights, or use --dtype float32"
        )
    layers = {
        layer: _layer_field(sums, layer, types, windows, settings, shard)
        for layer in track(list(sums.attention), "Fitting kernels")
    }
    flat = {key: _controls(sums, key, types) for key in sums.flat}
    field = MeanField(model.architecture, types, sums.inputs.result(), centroids, layers, flat)
    if kept_back is None:
        return field
    baselines = measure_baselines(model, field, kept_back)
    return replace(field, layers={n: replace(layers[n], baseline=baselines[n]) for n in layers})


def _layer_field(
    sums: CorpusSums,
    layer: int,
    types: TypeTable,
    windows: Windows,
    settings: Settings,
    shard: Shard,
) -> LayerField:
    shape, dtype, device = sums.model.architecture, sums.model.precision, sums.model.device
    measured = sums.attention.pop(layer)
    counts = sums.flat[shape.sliding_windows[layer] or 0].of_head(controls.COUNTS)

    def implied(kernel: ContextKernel, by_offset: bool) -> AttentionSums:
        classes = types.class_count
        expected = AttentionSums.zeros(len(kernel.pair), classes, classes, sums.context, device)
        for tokens in batches(shard.of(windows), 1 << 17):
            labels = types.labels(tokens.to(device), shape.causal)
            expected.add(kernel.tiles(labels), labels._replace(rows=labels.classes), by_offset)
        for table in expected:
            shard.add_up(table)
        return expected

    by_class = _by_class(measured, types), _by_class(counts, types)
    if settings.context_kernel == "pair-mean":
        context = context_fit.fit_pair_mean(*by_class, dtype)
    else:
        rounds = settings.scaling_rounds(shape, windows)
        context = context_fit.fit_max_entropy(*by_class, implied, rounds, settings.shrinkage, dtype)
    corpus = CorpusKernel.from_sums(measured, types, types.counts, dtype)
    values = types.fill_class_means(sums.values.pop(layer).result())
    values = values.unflatten(1, (shape.value_heads, shape.head_dim))
    text = slice(int(types.has_start), None)
    text_tokens = types.counts[text].sum()
    by_offset = ratio(measured.offset, counts.offset)
    by_offset[:, sums.context - 1] = measured.own[:, text].sum(1) / text_tokens
    return LayerField(
        corpus,
        context,
        values,
        corpus.class_outputs(values[: types.seen], types),
        (sums.outputs[layer] / text_tokens).to(dtype),
        by_offset.to(dtype),
        values.new_full((shape.heads, sums.context), torch.nan),
    )


def _by_class(sums: AttentionSums, types: TypeTable) -> AttentionSums:
    def pooled(table: Tensor) -> Tensor:
        return types.pool(table.T.contiguous()).T.contiguous()

    return sums._replace(own=pooled(sums.own), start=pooled(sums.start))


def _controls(sums: CorpusSums, key: int, types: TypeTable) -> Controls:
    flat, dtype = sums.flat[key], sums.model.precision
    return Controls(
        CorpusKernel.from_sums(flat.of_head(controls.UNIFORM), types, types.counts, dtype),
        CorpusKernel.from_sums(flat.of_head(controls.COUNTS), types, sums.keys_seen[key], dtype),
    )
