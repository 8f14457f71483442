"""From one layer's sums to its kernels and means."""

import torch

from attnfield.theory import context_fit, controls
from attnfield.theory.corpus_kernel import CorpusKernel
from attnfield.theory.corpus_sums import CorpusSums
from attnfield.theory.mean_field import Controls, LayerField
from attnfield.theory.ratio import ratio
from attnfield.theory.settings import Settings
from attnfield.theory.type_table import TypeTable


def layer_field(
    sums: CorpusSums, layer: int, fitted: context_fit.FittedText, settings: Settings
) -> LayerField:
    """Takes the layer's tables out of `sums`."""
    shape, dtype, types = sums.model.architecture, sums.model.precision, fitted.types
    measured = sums.attention.pop(layer)
    counts = sums.flat[shape.sliding_windows[layer] or 0].of_head(controls.COUNTS)
    pooled = context_fit.by_class(measured, types), context_fit.by_class(counts, types)
    if settings.context_kernel == "pair-mean":
        context = context_fit.fit_pair_mean(*pooled, dtype)
    else:
        rounds = settings.scaling_rounds(shape, fitted.windows)
        context = context_fit.fit_max_entropy(*pooled, fitted, rounds, settings.shrinkage, dtype)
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


def control_kernels(sums: CorpusSums, key: int, types: TypeTable) -> Controls:
    flat, dtype = sums.flat[key], sums.model.precision
    return Controls(
        CorpusKernel.from_sums(flat.of_head(controls.UNIFORM), types, types.counts, dtype),
        CorpusKernel.from_sums(flat.of_head(controls.COUNTS), types, sums.keys_seen[key], dtype),
    )
