"""Commands that run a whole study and write its files."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import attnfield as af
from attnfield import defaults
from attnfield.cli import options as o
from attnfield.cli.output import (
    print_json,
    print_table,
    require_table_and_figure,
    save_table_and_figure,
    show,
)
from attnfield.runtime.names import distinct_names
from attnfield.theory.core import limits


def analyze(
    corpus: o.OptionalCorpora = None,
    model: o.ModelName = defaults.MODEL,
    out: o.OutFolder = Path("out"),
    field: Annotated[Path | None, Option(help="Also save the field in this file.")] = None,
    revision: o.Revision = None,
    context: o.Context = None,
    max_tokens: o.PerText = defaults.ANALYSIS_TOKENS,
    classes: o.Classes = None,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Fit a field, score it on held-out text, rank the heads, and write OUT/report.html."""
    text = o.open_corpus(corpus, text_field, encoding)
    with af.show_progress():
        result = af.analyze(
            text,
            model,
            revision=revision,
            context=context,
            max_tokens=max_tokens,
            classes=classes,
            device=device,
            dtype=dtype,
            seed=seed,
            out=out,
            field_path=field,
            overwrite=overwrite,
        )
    if json:
        print_json(result.meta, result.rows)
    else:
        print(*(f"- {finding}" for finding in result.meta["findings"]), sep="\n")
        if text.field_read:
            print(f"Read from the field {text.field_read!r}")
        print(f"Report: {result.meta['report']}")


def training(
    corpus: o.OptionalCorpora = None,
    model: Annotated[str | None, Option(help="A Hub name, or a folder of checkpoints.")] = None,
    revisions: Annotated[
        str | None, Option(help="Hub revisions or folders, such as step0,step1000.")
    ] = None,
    steps: Annotated[
        int, Option(min=1, max=limits.STEPS, help="Of the small transformer's training.")
    ] = defaults.TRAINING_STEPS,
    every: Annotated[
        int, Option(min=1, max=limits.STEPS, help="Steps between its checkpoints.")
    ] = defaults.TRAINING_EVERY,
    out: Annotated[
        Path, Option(help="For the table, the figure, and revisions already done.")
    ] = Path("out"),
    context: o.Context = None,
    max_tokens: o.MaxTokens = defaults.REVISION_TOKENS,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Follow the mean field through training: a small transformer's, or saved revisions."""
    if revisions is None and (model or corpus or context or dtype):
        raise BadParameter("a corpus, --model, --context and --dtype go with --revisions")
    text = o.open_corpus(corpus, text_field, encoding) if revisions else None
    require_table_and_figure(out / "training", [text])
    with af.show_progress():
        if revisions is None:
            result = af.training(steps=steps, every=every, device=device, seed=seed)
        else:
            result = af.over_revisions(
                model,
                [revision.strip() for revision in revisions.split(",")],
                text,
                context=context,
                max_tokens=max_tokens,
                device=device,
                dtype=dtype,
                seed=seed,
                out=out,
            )
    save_table_and_figure(result, out / "training")
    gap = "context_gap", "context_gap_low", "context_gap_high"
    show(
        result,
        json,
        ["step", "loss", "corpus_loss", "context_loss", *gap, "deviation", "induction_score"],
    )


def figures(
    corpus: o.OptionalCorpora = None,
    out: o.OutFolder = Path("out/figures"),
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="A figure's name. May be repeated.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="May be repeated. [default: GPT-2, Pythia-70m, SmolLM2-135M]")
    ] = None,
    task: Annotated[
        list[Path] | None, Option(help="May be repeated. [default: capitalising words]")
    ] = None,
    context: o.Context = None,
    max_tokens: o.PerText = defaults.ANALYSIS_TOKENS,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Make every figure as PDF and PNG, with its numbers as CSV. Results are cached in OUT.

    It is the longest command: docs/performance.md gives the running time.
    """
    text = o.open_corpus(corpus, text_field, encoding)
    tasks = {
        name: o.read_task(Path(path), encoding)
        for name, path in distinct_names(task or (), stems=True).items()
    }
    with af.show_progress():
        rows = af.make_figures(
            out,
            only=only and ",".join(only).split(","),
            corpus=text,
            models=model,
            tasks=tasks,
            context=context,
            max_tokens=max_tokens,
            device=device,
            dtype=dtype,
            seed=seed,
        )
    if json:
        print_json({"out": str(out), "text_field": text.field_read, "seed": seed}, rows)
    else:
        if text.field_read:
            print(f"Read from the field {text.field_read!r}")
        print_table(rows, list(rows[0]))
