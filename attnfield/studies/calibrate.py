"""Measure a field's baselines anew, on other text."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from attnfield.corpus.overlap import Sketch, overlap
from attnfield.fields.binding import IN_SAMPLE, BoundField, FieldLike, ModelOptions, bind
from attnfield.fields.field import Field
from attnfield.inputs.ids import is_token_batch
from attnfield.inputs.tokenised import checked, tokenise_for
from attnfield.runtime.atomic import require_writable
from attnfield.runtime.entry import entry_point
from attnfield.studies.fit import by_document
from attnfield.theory.core.documents import DocumentWindows
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.core.type_table import count_tokens
from attnfield.theory.core.windows import WindowRange
from attnfield.theory.fitting.baseline import measure_baselines, with_baselines

_LEAST_WINDOWS = 2
_RECOGNISED_TOKENS = 250
"""The length of the stretches that are checked for having been fitted."""


@entry_point
def calibrate(
    field: FieldLike | BoundField,
    corpus: Any,
    *,
    max_tokens: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Unpack[ModelOptions],
) -> Field:
    """A copy of `field` whose scores are relative to `corpus`, where they then average 1.

    Only the baselines and their noise change.

    Args:
        field: a `Field`, or the path of one. It is left as it is.
        corpus: ordinary text of the kind that prompts should be compared with, in any form that
            `fit` takes. Stretches that the field was fitted to deviate too little, and are skipped.
        max_tokens: read no more of `corpus` than this.
        seed: chooses among many files, if `max_tokens` cannot reach them all.
        out: a file to save the new field in.
        overwrite: whether to replace a file at `out`.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> calibrated = af.calibrate(field, held_out, max_tokens=4000)
        >>> round(af.deviation(calibrated, held_out[0][:500]).meta["mean_score"])
        1
    """
    corpus, bound = checked(corpus), bind(field, **options)
    if out is not None:
        require_writable(
            Path(out), overwrite, inputs=[field, bound.field, corpus, bound.source.name]
        )
    stored = bound.field.mean_field
    context = stored.context if is_token_batch(corpus) else None
    text = tokenise_for(bound, corpus, max_tokens, seed, context)
    stored.require_length(text.context)
    if text.context < stored.context:
        raise AttnfieldError(
            f"these ids have rows of {text.context}, and the field needs baselines for "
            f"{stored.context} positions"
        )
    if text.window_count < _LEAST_WINDOWS:
        raise AttnfieldError(
            f"the corpus is too short: calibrating needs {_LEAST_WINDOWS} windows of "
            f"{text.tokens_per_window:,} tokens; give more text"
        )
    windows = _not_fitted(by_document(text), bound.field.text_sketch)
    baselines = measure_baselines(bound.model, bound.mean_field, windows)
    like = next(iter(stored.layers.values())).baseline
    shape = stored.architecture
    calibration = {
        **text.meta,
        "tokens": int(count_tokens(windows, shape.vocabulary, stored.types.has_start).sum()),
        "documents": len(np.unique(windows.documents)),
        "other_weights": bound.other_weights,
    }
    calibrated = replace(
        bound.field,
        mean_field=with_baselines(stored, map_tensors(baselines, lambda tensor: tensor.to(like))),
        meta={**bound.field.meta, "calibration": calibration},
    )
    if out is not None:
        calibrated.save(out, overwrite=overwrite)
    return calibrated


def _not_fitted(text: DocumentWindows, sketch: Sketch) -> DocumentWindows:
    if overlap(sketch, text) == 0:
        return text
    step = -(-_RECOGNISED_TOKENS // text.shape[1])
    ranges = (WindowRange(text, n, min(n + step, len(text))) for n in range(0, len(text), step))
    fresh = np.repeat([overlap(sketch, part) == 0 for part in ranges], step)[: len(text)]
    left = text.only(np.flatnonzero(fresh))
    if len(left) < _LEAST_WINDOWS or overlap(sketch, left) > IN_SAMPLE:
        raise AttnfieldError(
            "the field was fitted to this text, so baselines from it would be too low: "
            "calibrate on other documents"
        )
    if len(left) < len(text):
        logging.getLogger("attnfield").warning(
            f"{1 - fresh.mean():.0%} of this text was fitted to, and is left out of the baselines"
        )
    return left
