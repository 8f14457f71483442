"""The estimator: count the types, run the model, then fit the kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from attnfield.theory.analysis.unseen_values import VALUE_PRIOR
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.documents import DocumentWindows, document_groups
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention, Model, batch_tokens
from attnfield.theory.core.placement import moved
from attnfield.theory.core.progress import track
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.core.type_table import Labels, TypeTable, count_tokens
from attnfield.theory.core.windows import Windows, batches
from attnfield.theory.field.corpus_kernel import CorpusKernel
from attnfield.theory.field.mean_field import MeanField
from attnfield.theory.fitting.baseline import GROUPS, measure_baselines, with_baselines
from attnfield.theory.fitting.chain_fit import fit_chain
from attnfield.theory.fitting.classes import assign_classes, default_class_count
from attnfield.theory.fitting.context_fit import FittedText
from attnfield.theory.fitting.corpus_sums import CorpusSums
from attnfield.theory.fitting.layer_fit import control_kernels, layer_field
from attnfield.theory.fitting.settings import Settings
from attnfield.theory.fitting.shard import Shard
from attnfield.theory.fitting.stretch_sums import remaining_batches

ALONE = Shard()


class Supervisor:
    """What a caller adds around a fit's stages, such as checkpoints. This one adds nothing."""

    def admit(self, types: TypeTable) -> None:
        """Called once the types are counted, before any table is made. It may refuse."""

    def measuring(self, sums: CorpusSums) -> AbstractContextManager[Callable[[], None]]:
        """Surrounds the model's pass, and gives the call to make after each batch."""
        return nullcontext(lambda: None)


def estimate(
    model: Model,
    windows: Windows,
    kept_back: Windows | None,
    settings: Settings,
    supervisor: Supervisor | None = None,
    shard: Shard = ALONE,
    whole: Windows | None = None,
) -> MeanField:
    """Every fit goes through here.

    Args:
        model: what is measured.
        windows: [windows, T] ids, as `DocumentWindows` if several come from one document.
        kept_back: other windows of the same kind, for the baselines, which are NaN without them.
        settings: the estimator's choices.
        supervisor: adds checks and checkpoints.
        shard: this process's part of the work.
        whole: the text before it was split. With it, every split has the same shared classes.
    """
    supervisor = supervisor or Supervisor()
    types = count_types(model, windows, settings, whole)
    supervisor.admit(types)
    layers = settings.fitted_layers(model.architecture)
    centroids = types.seen if settings.all_centroids else types.tracked
    own, groups = shard.of(windows), None
    if kept_back is not None:
        groups = torch.from_numpy(document_groups(DocumentWindows.of(windows).documents, GROUPS))
    sums = CorpusSums(model, types, windows.shape[1], layers, centroids, groups, own.first)
    with supervisor.measuring(sums) as after_batch:
        size = settings.batch_tokens or batch_tokens(model)
        for tokens in remaining_batches(own, int(sums.windows_added), size, sums.stretches):
            sums.add(tokens)
            after_batch()
    return _fit_kernels(sums, windows, kept_back, settings, shard)


@torch.no_grad()
def corpus_kernels(
    model: Model, types: TypeTable, windows: Windows, tokens_per_batch: int
) -> list[CorpusKernel]:
    """Each layer's K and nothing else, for when means and Â would be wasted work."""
    shape, device = model.architecture, model.device
    sizes = shape.heads, types.seen, types.class_count, windows.shape[1]
    layers = [model.backend.accumulator(*sizes, device) for _ in range(shape.layers)]

    def record(labels: Labels, layer: int, attention: Attention) -> Tensor:
        return model.backend.attend_and_accumulate(
            attention.pattern, attention.raw_values, labels, layers[layer]
        )

    for batch in batches(windows, tokens_per_batch):
        tokens = batch.to(device)
        run_blocks(model, tokens, partial(record, types.labels(tokens, shape.causal)))
    return [
        CorpusKernel.from_sums(into.sums(model.precision), types, types.counts) for into in layers
    ]


def count_types(
    model: Model, windows: Windows, settings: Settings, whole: Windows | None = None
) -> TypeTable:
    """Count the types and fix the classes. The arguments are those of `estimate`."""
    shape = model.architecture
    has_start = shape.start_token is not None
    counts = count_tokens(windows, shape.vocabulary, has_start)
    unsplit = counts if whole is None else count_tokens(whole, shape.vocabulary, has_start)
    wanted = settings.classes
    if wanted is None:
        heads = shape.heads * len(settings.fitted_layers(shape))
        wanted = default_class_count(int(unsplit.sum()), heads, settings.table_budget)
    if isinstance(wanted, int | np.integer):
        classes = assign_classes(
            counts, model.token_embeddings(), int(wanted), settings.seed, unsplit
        )
    else:
        classes = torch.as_tensor(wanted, dtype=torch.int64)
        if classes.shape != counts.shape or classes.min() < 0:
            raise AttnfieldError(f"classes must hold a number from 0 for each of {len(counts)} ids")
    return TypeTable.build(counts, classes, len(windows) * has_start)


@torch.no_grad()
def _fit_kernels(
    sums: CorpusSums,
    windows: Windows,
    kept_back: Windows | None,
    settings: Settings,
    shard: Shard,
) -> MeanField:
    """`sums` is used up: each layer's tables are freed as its kernels are made."""
    model, shape, types = sums.model, sums.model.architecture, sums.types
    sums.merge(shard)
    centroids = torch.stack([means.result() for means in sums.centroids])
    sums.centroids.clear()
    if not centroids[-1].isfinite().all():
        raise AttnfieldError(
            "the model's activations are not finite: check its weights, or use --dtype float32"
        )
    fitted = FittedText(types, windows, shape.causal, shard, model.backend)
    flat = {key: into.sums(model.precision) for key, into in sums.flat.items()}
    layers = {
        layer: layer_field(sums, layer, flat[shape.sliding_windows[layer] or 0], fitted, settings)
        for layer in track(list(sums.attention), "Fitting kernels")
    }
    controls = {key: control_kernels(flat[key], sums.keys_seen[key], types) for key in flat}
    chain = fit_chain(map_tensors(types, Tensor.cpu), windows, model.precision)
    chain = moved(chain, model.device)
    prior, inputs = centroids.new_full((), VALUE_PRIOR), sums.inputs.result()
    field = MeanField(shape, types, inputs, centroids, layers, controls, chain, prior)
    if kept_back is None:
        return field
    return with_baselines(field, measure_baselines(model, field, kept_back, sums.spread))
