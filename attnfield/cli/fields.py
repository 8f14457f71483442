"""Commands that make and describe a field."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import attnfield as af
from attnfield import defaults
from attnfield.cli import options as o
from attnfield.cli.output import cell, print_json
from attnfield.fields.location import local_file
from attnfield.runtime.atomic import require_writable


def fit(
    corpus: o.Corpora,
    out: Annotated[Path, Option(help="The field file to write.")],
    model: o.ModelName = defaults.MODEL,
    revision: o.Revision = None,
    context: o.Context = None,
    max_tokens: o.MaxTokens = None,
    classes: o.Classes = None,
    table_budget: Annotated[
        float, Option(min=1e-6, help="GiB for the class tables.")
    ] = defaults.TABLE_BUDGET / 2**30,
    context_kernel: Annotated[
        defaults.ContextKernelName, Option(help="pair-mean is blind to distance.")
    ] = defaults.CONTEXT_KERNEL,
    rounds: Annotated[
        int | None,
        Option(min=1, help="Of iterative scaling. [default: 1, or 60 where that is cheap]"),
    ] = None,
    shrinkage: Annotated[
        float, Option(min=0, help="Prior mass on each pair of classes.")
    ] = defaults.SHRINKAGE,
    layers: Annotated[str | None, Option(help="Fit only these, such as 0-3,7.")] = None,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Fit a model's mean field on a corpus. After an interruption, the same command resumes."""
    text, chosen = o.open_corpus(corpus, text_field, encoding), o.integers(layers, "--layers")
    require_writable(out, overwrite, inputs=[text, model])
    with af.show_progress():
        af.fit(
            model,
            text,
            revision=revision,
            context=context,
            max_tokens=max_tokens,
            classes=classes,
            table_budget=table_budget * 2**30,
            context_kernel=context_kernel,
            rounds=rounds,
            shrinkage=shrinkage,
            layers=chosen,
            device=device,
            dtype=dtype,
            seed=seed,
            out=out,
            overwrite=overwrite,
        )
    if os.environ.get("RANK", "0") == "0":
        info(out, json)


def calibrate(
    field: o.FieldPath,
    corpus: o.Corpora,
    out: Annotated[Path, Option(help="The field file to write.")],
    max_tokens: o.MaxTokens = None,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    model: o.OtherModel = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.DType = None,
    allow_other_weights: o.OtherWeights = False,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Measure the baselines of deviation scores anew on other text, without refitting."""
    text = o.open_corpus(corpus, text_field, encoding)
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    require_writable(out, overwrite, inputs=[field, text, model])
    with af.show_progress():
        af.calibrate(
            field, text, max_tokens=max_tokens, seed=seed, out=out, overwrite=overwrite, **options
        )
    info(out, json)


def compact(
    field: o.FieldPath,
    out: Annotated[Path, Option(help="The compact field file to write.")],
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a lossy copy of a field in about a twentieth of the bytes. Every study takes it."""
    file = local_file(field)
    af.info(file)  # A wrong file is reported before the slow imports.
    require_writable(out, overwrite, inputs=[file])
    with af.show_progress():
        af.load(file).compact().save(out, overwrite=overwrite)
    info(out, json)


def info(field: o.FieldPath, json: o.Json = False) -> None:
    """Show a field's model, corpus and settings."""
    file = local_file(field)
    meta = {**af.info(file), "bytes": file.stat().st_size}
    if json:
        windows = meta["architecture"]["sliding_windows"]
        layers = meta["settings"]["layers"]
        print_json(meta, [{"layer": layer, "sliding_window": windows[layer]} for layer in layers])
        return
    del meta["architecture"]["sliding_windows"]
    meta.pop("model_probe", None)  # A page of numbers that only a check can read.
    for key, value in meta.items():
        if value is not None:
            print(f"{key:<22}{cell(value)}")
