"""Fit a model's mean field on a corpus."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import xxhash

from attnfield import processes
from attnfield.atomic import require_writable
from attnfield.checkpoint import Checkpoint, bytes_held
from attnfield.corpus import sketch
from attnfield.field import Field
from attnfield.resources import require_room
from attnfield.subject import Device, DType, Subject, open_subject
from attnfield.text import Text, checked, read_text
from attnfield.theory import estimator
from attnfield.theory.classes import DEFAULT_TABLE_BUDGET
from attnfield.theory.settings import Settings
from attnfield.theory.tiles import group_size
from attnfield.theory.type_table import TypeTable
from attnfield.theory.windows import Windows, digest


def fit(
    model: Any,
    corpus: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    classes: int | Sequence[int] | None = None,
    table_budget: float = DEFAULT_TABLE_BUDGET,
    context_kernel: Literal["max-entropy", "pair-mean"] = "max-entropy",
    rounds: int | None = None,
    shrinkage: float = 0.05,
    layers: Sequence[int] | None = None,
    device: Device = None,
    dtype: DType = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    distributed: bool | None = None,
) -> Field:
    """Measure the kernels, centroids and mean values of `model` on `corpus`.

    `corpus` is a path, a `Corpus`, any iterable of strings, or token ids [windows, T]. A few
    percent of it is kept back for the baselines of deviation scores. With `out`, the fit
    checkpoints beside that file, resumes from there, and saves the field in it.
    """
    settings = Settings(classes, table_budget, context_kernel, rounds, shrinkage, layers, seed=seed)
    path = None if out is None else Path(out)
    if path is not None:
        require_writable(path, overwrite)
    corpus = checked(corpus)
    processes.use_own_gpu()
    subject = open_subject(model, tokenizer, revision, device, dtype)
    text = read_text(corpus, subject, context, max_tokens, seed)
    text.require_windows(2, "a fit")
    fitted, kept_back = text.split(_kept_back_windows(text), seed)
    windows = fitted.windows()

    types = estimator.count_types(subject.model, windows, settings)
    meta = _describe(subject, fitted, kept_back, types, settings)
    job = _job(meta, types, windows)
    require_room(subject.model, types, meta["settings"]["layers"], path, bytes_held(path, job))
    sums = estimator.start_sums(subject.model, types, windows, settings)
    with processes.joined(subject.model.device, job, distributed) as shard:
        if path is None:
            estimator.add_windows(sums, shard.of(windows), settings)
        else:
            checkpoint = Checkpoint(path, f"{job}-{shard.rank}of{shard.count}", sums)
            checkpoint.restore()
            with checkpoint.saving() as after_batch:
                estimator.add_windows(sums, shard.of(windows), settings, after_batch)
        mean_field = estimator.finish(sums, windows, kept_back.windows(), settings, shard)
        field = Field(mean_field, sketch(windows), meta, subject)  # type: ignore[arg-type]
        if path is not None:
            if shard.rank == 0:
                field.save(path, overwrite=overwrite)
            shard.add_up(torch.zeros(1))  # No checkpoint goes before the field is safe.
            checkpoint.path.unlink(missing_ok=True)
    return field


def _kept_back_windows(text: Text) -> int:
    """3% of the text, more of a small one, and no more than a baseline can use."""
    tokens = text.window_count * text.tokens_per_window
    wanted = np.clip(0.03 * tokens, min(0.08 * tokens, 1024), 16384)
    return max(1, round(wanted / text.tokens_per_window))


def _describe(
    subject: Subject, fitted: Text, kept_back: Text, types: TypeTable, settings: Settings
) -> dict[str, Any]:
    shape = subject.model.architecture
    from_text = not isinstance(fitted.ids, np.ndarray)
    has_tokenizer = from_text or subject.options.get("tokenizer") is not None
    return {
        **subject.identity(),
        "weights_fingerprint": subject.fingerprint,
        "tokenizer_fingerprint": subject.tokenizer.fingerprint if has_tokenizer else None,
        "corpus": fitted.name,
        "tokens": fitted.window_count * fitted.tokens_per_window,
        "kept_back_tokens": kept_back.window_count * fitted.tokens_per_window,
        "types": types.seen - types.has_start,
        "context": fitted.context,
        "seed": int(settings.seed),
        "settings": {
            "classes": types.class_count - 1,
            "context_kernel": settings.context_kernel,
            "rounds": int(settings.scaling_rounds(shape, fitted.windows())),
            "shrinkage": float(settings.shrinkage),
            "layers": settings.fitted_layers(shape),
        },
        "architecture": json.loads(json.dumps(asdict(shape))),
        "attnfield_version": version("attnfield"),
    }


def _job(meta: dict[str, Any], types: TypeTable, windows: Windows) -> str:
    """A hash of everything that the sums and their layout depend on."""
    facts = [meta[key] for key in ("weights_fingerprint", "behaviour", "dtype", "architecture")]
    facts += [
        meta["settings"]["layers"],
        group_size(meta["architecture"]["heads"]),
        digest(windows),
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode() + types.classes.numpy().tobytes())
