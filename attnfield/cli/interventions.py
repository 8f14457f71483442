"""Commands that change what a model computes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import attnfield as af
from attnfield import defaults
from attnfield.cli import options as o
from attnfield.cli.output import (
    print_json,
    save_rows,
    save_table_and_figure,
    show,
    table_and_figure,
    with_tokens_quoted,
)
from attnfield.cli.prompts import PROMPTS_HELP, MetricName, Places, PromptsFile, places
from attnfield.runtime.atomic import require_writable, write_text
from attnfield.theory.core import limits
lazy from attnfield.inputs.prompt_rows import describes_prompts
lazy from attnfield.studies.attribution.study import Attribution


def attribute(
    field: o.FieldPath,
    prompts: Annotated[Path, Argument(metavar="PROMPTS", help=PROMPTS_HELP)],
    exact: Annotated[
        int, Option(min=0, max=limits.INDICES, help="Also really replace so many top heads.")
    ] = 0,
    metric: MetricName = None,
    reference: Annotated[
        str | None,
        Option(
            help=f"What replaces a head: {', '.join(defaults.REFERENCES)}. "
            "[default: contrast if the prompts have one, else context, the mean field]"
        ),
    ] = None,
    positions: Places = None,
    by: Annotated[
        Literal["head", "place", "term", "key", "token"],
        Option(help="What a row is. Tokens are those of the first prompt."),
    ] = "head",
    out: Annotated[Path | None, Option(help="Write the page (.html) or the rows (.csv).")] = None,
    curves: Annotated[
        Path | None,
        Option(help="Replace or keep the top heads, and write the curves as NAME.csv, .png, .pdf."),
    ] = None,
    top: o.Top = 15,
    model: o.OtherModel = None,
    revision: o.Revision = None,
    allow_other_weights: o.OtherWeights = False,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Estimate each head's signed effect on what the model says after some prompts."""
    if out and out.suffix.lower() not in (".html", ".csv"):
        raise BadParameter("the name must end in .html or .csv", param_hint="--out")
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    options |= {"metric": metric, "reference": reference, "positions": places(positions)}
    drawn = table_and_figure(curves) if curves else []
    if out and out.resolve() in [path.resolve() for path in drawn]:
        raise BadParameter("--curves writes that file too", param_hint="--out")
    for path in (out, *drawn) if out else drawn:
        require_writable(path, overwrite=True, inputs=[field, prompts, model])
    given = af.Prompts(prompts, encoding=encoding)
    with af.show_progress():
        result = af.attribute(field, given, exact=exact, **options)
        rows = result.rows if by == "head" else getattr(result, f"by_{by}")().to_dict("records")
        if curves:
            save_table_and_figure(result.curves(seed=seed), curves)
            result.meta["curves"] = f"{curves}.csv, .png and .pdf"
    if out and out.suffix.lower() == ".html":
        write_text(out, result.to_html())
    elif out:
        save_rows(rows, out)
    if json:
        print_json(result.meta, rows)
    else:
        show(result, json, rows=_worth_showing(result, rows, max(top, exact)))


def _worth_showing(result: Attribution, rows: list[dict[str, Any]], count: int) -> list[Any]:
    """The top heads' rows. Of a split of their effects, as many of the largest parts."""
    best = result.top(count)
    if rows is result.rows:
        return best
    heads = {(row["layer"], row["head"]) for row in best}
    parts = [row for row in rows if (row["layer"], row["head"]) in heads]
    return with_tokens_quoted(sorted(parts, key=lambda row: -abs(row["effect"]))[:count])


def substitute(
    field: o.FieldPath,
    corpus: Annotated[list[str] | None, Argument(metavar="[CORPUS...]", help=o.CORPUS_HELP)] = None,
    prompts: PromptsFile = None,
    heads: Annotated[
        str | None, Option(help="Such as 5.1,6.9, or 5 for a layer. [default: all]")
    ] = None,
    but: Annotated[str | None, Option(help="Heads to leave as they are.")] = None,
    modes: Annotated[
        str | None,
        Option(help="Some of corpus, context, pattern, values, mean, zero and contrast."),
    ] = None,
    positions: Places = None,
    metric: MetricName = None,
    sweep: Annotated[
        bool,
        Option(
            "--sweep",
            help="One head at a time, beside mean and zero ablation, by default on "
            f"{defaults.SWEEP_TOKENS:,} tokens of a corpus.",
        ),
    ] = False,
    top: o.Top = 15,
    context: o.Context = None,
    max_tokens: o.MaxTokens = None,
    model: o.OtherModel = None,
    revision: o.Revision = None,
    allow_other_weights: o.OtherWeights = False,
    text_field: o.TextField = None,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Measure the loss on a corpus, or a metric on prompts, with heads replaced."""
    if bool(corpus) == bool(prompts):
        raise BadParameter("give either a corpus or --prompts")
    if corpus and len(corpus) == 1 and not (text_field or context or max_tokens):
        prompts = Path(corpus[0]) if describes_prompts(corpus[0], encoding) else None
    if metric and not prompts:
        raise BadParameter("it needs --prompts", param_hint="--metric")
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    given: dict[str, Any] = {"modes": modes, "max_tokens": max_tokens, "metric": metric}
    options |= {name: value for name, value in given.items() if value}
    options |= {"heads": heads, "but": but, "positions": places(positions), "context": context}
    text = (
        af.Prompts(prompts, encoding=encoding)
        if prompts
        else o.open_corpus(corpus, text_field, encoding)
    )
    with af.show_progress():
        result = (af.head_sweep if sweep else af.substitution_losses)(
            field, text, seed=seed, **options
        )
    size = (lambda row: -abs(row["effect"])) if prompts else (lambda row: -row["loss_increase"])
    show(result, json, rows=sorted(result.rows, key=size)[:top] if sweep else None)


def function_vector(
    field: o.FieldPath,
    task: Annotated[Path, Option(help=o.TASK_HELP)],
    methods: Annotated[str, Option(help="Which to run.")] = ",".join(
        defaults.FUNCTION_VECTOR_METHODS
    ),
    shots: o.Shots = defaults.SHOTS,
    count: o.Count = defaults.FUNCTION_VECTOR_QUESTIONS,
    model: o.OtherModel = None,
    revision: o.Revision = None,
    allow_other_weights: o.OtherWeights = False,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Build function vectors from deviation, and compare them with causal mediation."""
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    pairs = o.read_task(task, encoding)
    with af.show_progress():
        result = af.function_vector(
            field, pairs, methods=methods.split(","), shots=shots, count=count, seed=seed, **options
        )
    show(result, json)
