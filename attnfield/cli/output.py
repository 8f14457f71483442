"""Printing a result, for people or as JSON."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy from rich.console import Console
lazy from rich.table import Table

from attnfield.runtime.atomic import replacing, require_writable
lazy from attnfield.figures.output import panels, save_figure
lazy from attnfield.figures.tables import write_csv
lazy from attnfield.result import Result

Row = dict[str, Any]


def print_json(meta: Row, rows: list[Row]) -> None:
    print(json.dumps(_finite({"meta": meta, "rows": rows}), allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cell(value: Any) -> str:
    if isinstance(value, float) and not math.isnan(value):
        return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1e5 else f"{value:.2g}"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {cell(item)}" for key, item in value.items())
    text = "-" if value is None or value != value else str(value)
    return text if text.isprintable() else ascii(text)


def print_table(rows: list[Row], columns: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="left" if isinstance(rows[0][name], str) else "right")
    for row in rows:
        table.add_row(*(cell(row[name]) for name in columns))
    # Wide enough that no number is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def show(
    result: Result,
    as_json: bool,
    columns: Sequence[str] | None = None,
    rows: list[Row] | None = None,
) -> None:
    """People get `columns` of `rows`, by default all, under one line of the result's labels."""
    if as_json:
        print_json(result.meta, result.rows)
        return
    left_out = ("fitted_model", "overlap", "contexts_overlap", "seed")
    labels = {
        key: value
        for key, value in result.meta.items()
        if key not in left_out
        and value is not False
        and value is not None
        and not isinstance(value, dict)
        and value != []
    }
    print(cell(labels))
    rows = result.rows if rows is None else rows
    print_table(rows, columns or list(rows[0]))


def with_tokens_quoted(rows: list[Row]) -> list[Row]:
    """So that a token's spaces show."""
    return [{**row, "token": repr(row["token"])} if "token" in row else row for row in rows]


def save_rows(rows: list[Row], path: Path) -> None:
    write_csv(pd.DataFrame(rows), path)


def save_arrays(arrays: dict[str, Any], path: Path) -> None:
    # Given a name, NumPy would add .npz to one that ends in .NPZ.
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def table_and_figure(stem: Path) -> list[Path]:
    return [Path(f"{stem}.{suffix}") for suffix in ("csv", "png", "pdf")]


def require_table_and_figure(stem: Path, inputs: Sequence[Any]) -> None:
    for path in table_and_figure(stem):
        require_writable(path, overwrite=True, inputs=inputs)


def save_table_and_figure(result: Result, stem: Path) -> None:
    save_rows(result.rows, Path(f"{stem}.csv"))
    figure, axes = panels(1, 1)
    result.plot(axes[0, 0])
    save_figure(figure, stem)
    result.meta["files"] = f"{stem}.csv, .png and .pdf"
