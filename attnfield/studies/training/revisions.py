"""Training dynamics over saved checkpoints: Hub revisions, or local folders."""

import gc
import logging
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from attnfield import defaults
from attnfield.fields.binding import bind
from attnfield.inputs import probes
from attnfield.inputs.tokenised import TokenisedCorpus, checked, start_token_of, tokenise
from attnfield.models.source import Device, DType, open_model
from attnfield.runtime.entry import entry_point
from attnfield.runtime.progress import quiet_stages
from attnfield.runtime.result_cache import cached, model_state
from attnfield.studies.fit import fit
from attnfield.studies.training.curve import Training, checkpoint_row, onsets
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
from attnfield.theory.core.windows import digest

_HELD_OUT_SHARE, _PROBE_PROMPTS = 0.2, 16
_STEP_UNITS = {"": 1, "k": 10**3, "m": 10**6}
_NUMBER = r"\d++(?:_\d{3}(?![\da-z]))*+(?:\.\d+(?=[kme]))?+(?:e\d)?+"
_STEP = rf"(?P<number>{_NUMBER})(?P<unit>[km]?)(?![\da-z])"
_NAMED_STEP = re.compile(rf"(?:steps?|checkpoint|ckpt|iter)[-_=]?{_STEP}", re.IGNORECASE)
_BARE_STEP = re.compile(rf"{_STEP}(?:[-_]?(?:steps?|ckpt|checkpoint))?", re.IGNORECASE)


@entry_point
def over_revisions(
    model: str | os.PathLike[str] | None,
    revisions: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    corpus: Any = None,
    *,
    tokenizer: Any = None,
    context: int | None = None,
    max_tokens: int | None = defaults.REVISION_TOKENS,
    device: Device = None,
    dtype: DType = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Training:
    """Fit and score each revision in turn, with one in memory at a time.

    Args:
        model: A Hub name, a folder of checkpoints, or None.
        revisions: Each a branch of the Hub `model`, a folder inside `model`, or any folder. If
            every name states a step, the rows have those steps, and otherwise 0, 1, 2 and so on.
        corpus: Four fifths of it are fitted, and the rest is scored.
        tokenizer: In place of the model's own.
        context: The length of a window.
        max_tokens: The most to read.
        device: Where to run.
        dtype: The precision to run in.
        seed: Fixes the split, the classes and the probe.
        out: A folder that keeps each finished revision, which is then not done again.

    Examples:
        >>> from transformers import AutoModelForCausalLM
        >>> name = "EleutherAI/pythia-14m"
        >>> AutoModelForCausalLM.from_pretrained(name).save_pretrained("run/checkpoint-500")
        >>> run = af.over_revisions(
        ...     "run", ["checkpoint-500"], fitted, tokenizer=name, context=128, max_tokens=4000
        ... )
        >>> run.to_frame().step.tolist()
        [500]
    """
    if not revisions:
        raise AttnfieldError("name at least one revision, with --revisions")
    revisions = [revisions] if isinstance(revisions, str | os.PathLike) else revisions
    names, corpus = [str(revision) for revision in revisions], checked(corpus)
    places = [_locate(model, name) for name in names]
    if tokenizer is None and model is not None and Path(model, "tokenizer_config.json").exists():
        tokenizer = model
    # Opening reads the configuration alone, so a wrong name shows before any work is done.
    opened = partial(open_model, tokenizer=tokenizer, device=device, dtype=dtype)
    first = opened(places[0][0], revision=places[0][1], start_token=start_token_of(corpus))
    sources = [opened(name, revision=at, start_token=first.start_token) for name, at in places]
    text = tokenise(corpus, first, context, max_tokens, seed)
    text.require_windows(3, "a fit and a score")
    fitted, held_out = text.split(max(1, round(_HELD_OUT_SHARE * text.window_count)), seed)
    settings = [digest(fitted.windows()), digest(held_out.windows()), str(dtype), seed]

    rows = []
    for index, name in enumerate(track(names, "Revisions")):
        key = [*settings, sources[0].identity(), model_state(*places[index])]
        measure = partial(_measure, sources.pop(0), fitted, held_out, seed)
        row = cached(None if out is None else Path(out, "cache"), "revision", key, measure)
        del measure
        gc.collect()
        rows.append({"revision": name, **row})

    numbers = [step_of(name) for name in names]
    steps = range(len(names)) if None in numbers else numbers
    rows = [{"step": step, **row} for step, row in zip(steps, rows, strict=True)]
    meta = {"model": str(model or "local checkpoints"), **text.meta, "seed": seed}
    return Training({**meta, "identical_revisions": _identical(rows), **onsets(rows)}, rows)


def step_of(revision: str) -> int | None:
    """The step that a revision's name states, as in step500, checkpoint-1_000 or step1.5k."""
    name = Path(revision).name
    found = _NAMED_STEP.search(name) or _BARE_STEP.fullmatch(name)
    if found is None:
        return None
    return round(Decimal(found["number"]) * _STEP_UNITS[found["unit"].lower()])


def _measure(
    source: Any, fitted: TokenisedCorpus, held_out: TokenisedCorpus, seed: int
) -> dict[str, Any]:
    with quiet_stages():
        bound = bind(fit(source, fitted, seed=seed, distributed=False))
        row = checkpoint_row(
            bound, held_out, probes.induction_prompts(bound, 1.0, _PROBE_PROMPTS, seed)
        )
    return {**row, "weights_fingerprint": source.fingerprint}


def _locate(model: str | os.PathLike[str] | None, revision: str) -> tuple[str, str | None]:
    if model is not None and Path(model, revision).is_dir():
        return str(Path(model, revision)), None
    if any(Path(revision, name).exists() for name in ("config.json", "adapter_config.json")):
        return revision, None
    if model is None or Path(model).is_dir():
        raise AttnfieldError(f"the checkpoint folder {Path(model or '', revision)} does not exist")
    return str(model), revision


def _identical(rows: list[dict[str, Any]]) -> list[list[str]]:
    by_weights: dict[str, list[str]] = {}
    for row in rows:
        by_weights.setdefault(row["weights_fingerprint"], []).append(row["revision"])
    groups = [names for names in by_weights.values() if len(names) > 1]
    for names in groups:
        logging.getLogger("attnfield").warning(f"{' and '.join(names)} hold identical weights")
    return groups
