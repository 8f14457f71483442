"""From one layer's sums to its kernels and means."""

import torch
from torch import Tensor

from attnfield.theory import context_fit, controls
from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.context_kernel import ContextKernel
from attnfield.theory.corpus_kernel import CorpusKernel
from attnfield.theory.corpus_sums import CorpusSums
from attnfield.theory.mean_field import Controls, LayerField
from attnfield.theory.ratio import ratio
from attnfield.theory.settings import Settings
from attnfield.theory.shard import Shard
from attnfield.theory.type_table import TypeTable
from attnfield.theory.windows import Windows, batches


def layer_field(
    sums: CorpusSums,
    layer: int,
    types: TypeTable,
    windows: Windows,
    settings: Settings,
    shard: Shard,
) -> LayerField:
    """Takes the layer's tables out of `sums`. Â is fitted on the `shard`'s part of `windows`."""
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


def control_kernels(sums: CorpusSums, key: int, types: TypeTable) -> Controls:
    flat, dtype = sums.flat[key], sums.model.precision
    return Controls(
        CorpusKernel.from_sums(flat.of_head(controls.UNIFORM), types, types.counts, dtype),
        CorpusKernel.from_sums(flat.of_head(controls.COUNTS), types, sums.keys_seen[key], dtype),
    )
