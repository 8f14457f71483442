"""Commands that read fields, and run no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import attnfield as af
from attnfield.cli import options as o
from attnfield.cli.output import show


def heads(
    field: o.FieldPath,
    pairs: Annotated[int, Option(min=0, help="The strongest pairs of types to list.")] = 3,
    json: o.Json = False,
) -> None:
    """Show what each head does on average: its mass by kind of key, reach and strongest pairs."""
    af.info(field)
    result = af.load(field).heads(pairs)
    spelled = "{query!r}→{key!r} {attention:.2f}".format_map
    rows = [
        row | {"role": row["role"] or "-", "pairs": ", ".join(map(spelled, row["pairs"]))}
        for row in result.rows
    ]
    show(result, json, rows=rows)


def spectrum(
    field: o.FieldPath,
    head: Annotated[str, Argument(metavar="LAYER.HEAD", help="Such as 4.11.")],
    top: o.Top = 20,
    json: o.Json = False,
) -> None:
    """Show the eigenvalues and singular values of one head's kernel."""
    chosen = o.one_head(head, "LAYER.HEAD")
    af.info(field)
    result = af.load(field).spectrum(*chosen)
    show(result, json, rows=result.rows[:top])


def compare(
    field: o.FieldPath,
    other: Annotated[Path, Argument(metavar="FIELD2", help="Of another corpus or checkpoint.")],
    top: o.Top = 20,
    json: o.Json = False,
) -> None:
    """Rank heads by how much they differ between two fields, against sampling noise."""
    for path in (field, other):
        af.info(path)
    result = af.compare(field, other)
    show(result, json, rows=result.top(top))
