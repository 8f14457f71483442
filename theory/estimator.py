"""The estimator: count the types, run the model, then fit the kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.baseline import measure_baselines
from attnfield.theory.blocks import run_blocks
from attnfield.theory.classes import assign_classes, default_class_count
from attnfield.theory.context_fit import FittedText
from attnfield.theory.corpus_kernel import CorpusKernel
from attnfield.theory.corpus_sums import CorpusSums
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.layer_fit import control_kernels, layer_field
from attnfield.theory.mean_field import MeanField, map_tensors
from attnfield.theory.model import Attention, Model
from attnfield.theory.progress import track
from attnfield.theory.settings import Settings
from attnfield.theory.shard import Shard
from attnfield.theory.type_table import Labels, TypeTable, count_tokens
from attnfield.theory.windows import Rows, Windows, batch_tokens, batches

ALONE = Shard()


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

    def record(labels: Labels, layer: int, attention: Attention) -> Tensor:
        return layers[layer].record(labels, attention)

    for batch in batches(windows, tokens_per_batch):
        tokens = batch.to(device)
        run_blocks(model, tokens, partial(record, types.labels(tokens, shape.causal)))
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
    layers = settings.fitted_layers(model.architecture)
    centroids = types.seen if settings.all_centroids else types.tracked
    return CorpusSums(model, types, windows.shape[1], layers, centroids)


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
    fitted = FittedText(types, windows, model.architecture.causal, shard)
    layers = {
        layer: layer_field(sums, layer, fitted, settings)
        for layer in track(list(sums.attention), "Fitting kernels")
    }
    flat = {key: control_kernels(sums, key, types) for key in sums.flat}
    field = MeanField(model.architecture, types, sums.inputs.result(), centroids, layers, flat)
    if kept_back is None:
        return field
    baselines = measure_baselines(model, field, kept_back)
    return replace(field, layers={n: replace(layers[n], baseline=baselines[n]) for n in layers})
