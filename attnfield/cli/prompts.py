"""What the commands that read prompts share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import attnfield as af
from attnfield import defaults
from attnfield.cli import options as o
from attnfield.cli.output import save_arrays, save_rows, show

PROMPTS_HELP = "A row for each prompt: JSON Lines, JSON, CSV or Parquet."
PromptsFile = Annotated[Path | None, Option("--prompts", help=PROMPTS_HELP)]
Places = Annotated[
    str | None,
    Option(
        help="Such as 1-4, -1 for a prompt's last token, or the name of a place. The start "
        "token is 0. [default: all]"
    ),
]
MetricName = Annotated[
    str | None, Option(help=f"One of {', '.join(defaults.METRICS)}. [default: by the answers]")
]


def places(text: str | None) -> list[int | str] | None:
    """What is not a number or a range is a name, or a piece of the text."""
    if text is None:
        return None
    items = text.split(",")
    words = [item for item in items if re.search(r"[^-+\d\s]", item)]
    numbers = [item for item in items if item not in words]
    return [*(o.integers(",".join(numbers) if numbers else None, "--positions") or ()), *words]


def deviation_by_prompt(
    field: Path,
    prompts: Any,
    heads: str | None,
    positions: list[int | str] | None,
    out: Path | None,
    top: int,
    json: bool,
    options: dict[str, Any],
) -> None:
    """`deviation --by prompt`. A .csv file gets the rows, and a .npz file the arrays."""
    with af.show_progress():
        result = af.deviation_vectors(field, prompts, heads=heads, positions=positions, **options)
    if out and out.suffix.lower() == ".npz":
        save_arrays(result.arrays(), out)
    elif out:
        save_rows(result.rows, out)
    show(result, json, rows=sorted(result.rows, key=lambda row: -row["score"])[:top])
