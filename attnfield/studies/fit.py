"""Fit a model's mean field on a corpus."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attnfield import __version__, defaults
from attnfield.corpus import sketch
from attnfield.fields.field import Field
from attnfield.inputs.tokenised import TokenisedCorpus, checked, start_token_of, tokenise
from attnfield.models.source import Device, DType, ModelSource, open_model
from attnfield.runtime import processes
from attnfield.runtime.atomic import require_writable
from attnfield.runtime.entry import entry_point
from attnfield.runtime.supervisor import MachineSupervisor
from attnfield.theory.core import limits
from attnfield.theory.core.documents import DocumentWindows
from attnfield.theory.core.type_table import TypeTable
from attnfield.theory.core.windows import digest
from attnfield.theory.fitting.estimator import estimate
from attnfield.theory.fitting.settings import Settings


@entry_point
def fit(
    model: Any,
    corpus: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    classes: int | Sequence[int] | None = None,
    table_budget: float = defaults.TABLE_BUDGET,
    context_kernel: defaults.ContextKernelName = defaults.CONTEXT_KERNEL,
    rounds: int | None = None,
    shrinkage: float = defaults.SHRINKAGE,
    layers: Sequence[int] | None = None,
    device: Device = None,
    dtype: DType = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    distributed: bool | None = None,
) -> Field:
    """Measure the kernels, centroids and mean values of `model` on `corpus`.

    Args:
        model: a Hub name, a folder, a loaded model, a (model, tokenizer) pair or a synthetic model.
        corpus: a path, a `Corpus`, any iterable of strings, or token ids [windows, T]. By default,
            State of the Union addresses. Up to a tenth is kept back for the scores' baselines.
        tokenizer: by default the model's own.
        revision: a branch, tag or commit on the Hub.
        context: the length of a window, with its start token.
        max_tokens: read no more of `corpus` than this.
        classes: their number, or the class of every token id. By default it follows the corpus.
        table_budget: bytes that the class tables may take, when `classes` is not given.
        context_kernel: "max-entropy", or "pair-mean", which is blind to distance.
        rounds: of iterative scaling. By default 1, or 60 where that is cheap.
        shrinkage: the prior mass on each pair of classes.
        layers: fit only these.
        device: where the model runs. By default CUDA, if it is present.
        dtype: of the model's weights.
        seed: chooses the documents that are kept back.
        out: a file to save the field in. The fit checkpoints beside it, and resumes from there.
        overwrite: whether to replace a file at `out`.
        distributed: whether to share the work between the processes of a `torch.distributed`
            group. By default it is shared under torchrun, unless the caller made the group.

    Examples:
        >>> small = af.fit("EleutherAI/pythia-14m", fitted, max_tokens=2000, layers=[0, 1])
        >>> small.heads().to_frame().layer.unique().tolist()
        [0, 1]
    """
    settings = Settings(classes, table_budget, context_kernel, rounds, shrinkage, layers)
    seed = limits.counted("--seed", seed, limits.SEED, least=0)
    corpus, path = checked(corpus), None if out is None else Path(out)
    if path is not None:
        require_writable(path, overwrite, inputs=[corpus, model, tokenizer])
    with processes.own_gpu():
        source = open_model(model, tokenizer, revision, device, dtype, start_token_of(corpus))
        text = tokenise(corpus, source, context, max_tokens, seed)
        text.require_windows(2, "a fit")
        fitted, kept_back = text.split(_kept_back_windows(text), seed, keep_places=True)
        source.require_followed(fitted.context)
        windows, held_out, runner = by_document(fitted), by_document(kept_back), source.model
        facts = _sums_depend_on(source), digest(windows), digest(windows.documents[:, None])
        with processes.joined(runner.device, distributed) as shard:
            supervisor = MachineSupervisor(runner, settings, facts, path, shard)
            mean_field = estimate(
                runner, windows, held_out, settings, supervisor, shard, text.windows()
            )
            meta = _describe(source, fitted, kept_back, mean_field.types, settings, seed)
            field = Field(mean_field, sketch(windows), meta, source)
            if path is not None and shard.rank == 0:
                field.save(path, overwrite=overwrite)
            shard.add_up(torch.zeros(1))  # No checkpoint goes before the field is safe.
            supervisor.remove_checkpoint()
    return field


def by_document(text: TokenisedCorpus) -> DocumentWindows:
    """The text's windows. Only those that we cut from running text may begin anywhere."""
    joined = not (isinstance(text.ids, np.ndarray) or text.has_rows)
    return DocumentWindows(text.windows(), text.documents(), joined)


def _kept_back_windows(text: TokenisedCorpus) -> int:
    """6% of the text, more of a small one, and no more than a baseline can use.

    An interval needs a few windows, however long they are.
    """
    count, tokens = text.window_count, max(1, text.tokens)
    wanted = np.clip(0.06 * tokens, min(0.1 * tokens, 4096), 16384)
    return max(1, min(4, count // 5), round(count * wanted / tokens))


def _describe(
    source: ModelSource,
    fitted: TokenisedCorpus,
    kept_back: TokenisedCorpus,
    types: TypeTable,
    settings: Settings,
    seed: int,
) -> dict[str, Any]:
    shape = source.model.architecture
    has_tokenizer = fitted.used_tokenizer or source.options.get("tokenizer") is not None
    return {
        **source.record(),
        "tokenizer_fingerprint": source.tokenizer.fingerprint if has_tokenizer else None,
        **fitted.meta,
        "tokens": fitted.tokens,
        "kept_back_tokens": kept_back.tokens,
        "types": types.seen - types.has_start,
        "context": fitted.context,
        "seed": seed,
        "settings": {
            "classes": types.class_count - 1,
            "context_kernel": settings.context_kernel,
            "rounds": int(settings.scaling_rounds(shape, fitted.windows())),
            "shrinkage": float(settings.shrinkage),
            "layers": settings.fitted_layers(shape),
        },
        "architecture": json.loads(json.dumps(asdict(shape))),
        "attnfield_version": __version__,
    }


def _sums_depend_on(source: ModelSource) -> list[Any]:
    identity, shape = source.identity(), asdict(source.model.architecture)
    return [source.fingerprint, identity["behaviour"], identity["dtype"], shape]
