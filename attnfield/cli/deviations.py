"""Commands that measure deviation."""

from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

import attnfield as af
from attnfield import defaults
from attnfield.cli import options as o
from attnfield.cli.output import print_json, save_arrays, save_rows, show, with_tokens_quoted
from attnfield.cli.prompts import Places, PromptsFile, deviation_by_prompt, places
from attnfield.runtime.atomic import require_writable, write_text


def deviation(
    field: o.FieldPath,
    text: Annotated[list[str] | None, Option(help="A prompt. May be repeated.")] = None,
    prompts: PromptsFile = None,
    probe: Annotated[Literal["induction"] | None, Option(help="Repeated random tokens.")] = None,
    task: o.Task = None,
    repeated: Annotated[
        float, Option(min=0, max=1, help="The share of the probe that repeats.")
    ] = defaults.REPEATED,
    shots: o.Shots = defaults.SHOTS,
    shuffled: Annotated[bool, Option("--shuffled", help="Give the shots wrong answers.")] = False,
    preamble: Annotated[
        bool,
        Option(help="Put prose before the shots, so that their number does not move the query."),
    ] = True,
    count: o.Count = defaults.PROBE_PROMPTS,
    by: Annotated[
        Literal["head", "layer", "prompt", "token", "key", "geometry"],
        Option(help="What a row is. The last three are of the first prompt."),
    ] = "head",
    head: Annotated[
        str | None, Option(help="Such as 5.1, for --by token and key. --by prompt takes several.")
    ] = None,
    positions: Places = None,
    out: Annotated[
        Path | None,
        Option(help="Write the page (.html), the rows (.csv), or --head's raw vectors (.npz)."),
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
    """Score each head's departure from its mean field, on a text, a probe or a task."""
    if sum(source is not None for source in (text or None, prompts, probe, task)) != 1:
        raise BadParameter("give exactly one of --text, --prompts, --probe and --task")
    suffix = out.suffix.lower() if out else None
    if suffix not in (None, ".html", ".csv", ".npz"):
        raise BadParameter("the name must end in .html, .csv or .npz", param_hint="--out")
    if by == "prompt" and (probe or task or suffix == ".html"):
        raise BadParameter("prompt needs --text or --prompts, and has no page", param_hint="--by")
    of_one_head = by != "prompt" and (head is not None or by == "key" or suffix == ".npz")
    chosen = o.one_head(head or "", "--head") if of_one_head else None
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    if out:
        require_writable(out, overwrite=True, inputs=[field, prompts, task, model])
    pairs, where = o.read_task(task, encoding), places(positions)
    given = af.Prompts(prompts, encoding=encoding) if prompts else text or None
    if by == "prompt":
        return deviation_by_prompt(field, given, head, where, out, top, json, options)
    with af.show_progress():
        result = af.deviation(
            field,
            given,
            positions=where,
            probe=probe,
            repeated=repeated,
            task=pairs,
            shots=shots,
            shuffled=shuffled,
            preamble=preamble,
            count=count,
            seed=seed,
            **options,
        )
    rows = result.table(by, chosen)
    if out and suffix == ".html":
        write_text(out, result.to_html())
    elif out and suffix == ".npz" and chosen:
        save_arrays(result.detail().vectors(*chosen), out)
    elif out:
        save_rows(rows, out)
    if json:
        print_json(result.meta, rows)
    elif by == "head":
        show(result, json, list(rows[0])[:8], result.top(top))
    else:
        if by == "token" and not chosen:
            rows = sorted(rows, key=lambda row: -row["score"])[:top]
        show(result, json, rows=with_tokens_quoted(rows))


def reliance(
    field: o.FieldPath,
    task: o.Task = None,
    count: o.Count = defaults.PROBE_PROMPTS,
    model: o.OtherModel = None,
    revision: o.Revision = None,
    allow_other_weights: o.OtherWeights = False,
    encoding: o.Encoding = defaults.ENCODING,
    device: o.Device = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Set deviation against the loss that the context saves, on induction or on a task."""
    options = o.model_options(field, model, revision, device, dtype, allow_other_weights)
    pairs = o.read_task(task, encoding)
    with af.show_progress():
        result = af.reliance(
            field, task=pairs, name=task.stem if task else None, count=count, seed=seed, **options
        )
    show(result, json)
