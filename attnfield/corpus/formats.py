"""Read the rows or the documents of one file."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy from pyarrow.parquet import ParquetFile

from attnfield.corpus.chunks import PIECE_CHARS
from attnfield.corpus.columns import FieldReader
from attnfield.corpus.conversations import is_turn
from attnfield.corpus.documents import Document, is_id
from attnfield.corpus.files import (
    JSON_SUFFIXES,
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    check_encoding,
    check_file,
    format_suffix,
    read_lines,
)
from attnfield.corpus.records import json_records
from attnfield.corpus.tables import table_records
from attnfield.theory.core.errors import AttnfieldError

type Columns = Callable[[Collection[str]], list[str] | None]

_PARQUET_BATCH_ROWS = 64
_PARQUET_BUFFER_BYTES = 2**20


def file_documents(path: Path, fields: FieldReader, encoding: str) -> Iterator[Document]:
    if format_suffix(path) in RECORD_SUFFIXES:
        yield from fields.documents(read_rows(path, encoding, fields.names, fields.columns))
    else:
        yield read_lines(path, encoding, PIECE_CHARS)


def read_rows(
    path: Path, encoding: str, names: Collection[str], columns: Columns | None = None
) -> Iterator[tuple[str, Any]]:
    """(place, row) for each row of a JSON Lines, JSON, CSV, TSV or Parquet file.

    A row is a dict, or in JSON whatever value stands there. A table's cells are strings, and an
    empty one is None. `place` names the file and the line, for error messages.

    Args:
        path: The file, which may be compressed.
        encoding: Of a text file.
        names: Fields that the caller looks for. They tell a table's header from titles above it.
        columns: Given the names of a Parquet file's columns, those to load. By default, all.
    """

    def is_part(item: Any) -> bool:
        """Turns make one conversation, unless the caller asks for a field of theirs."""
        return is_id(item) or (is_turn(item) and item.keys().isdisjoint(names))

    check_encoding(encoding)
    check_file(path)
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return json_records(path, encoding, is_part)
    if suffix in TABLE_SUFFIXES:
        return table_records(path, encoding, names)
    if suffix == ".parquet":
        return _parquet_records(path, columns)
    raise AttnfieldError(f"{path}: the name must end in one of {' '.join(RECORD_SUFFIXES)}")


def _parquet_records(path: Path, columns: Columns | None) -> Iterator[tuple[str, Any]]:
    try:
        with ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as table:
            chosen = columns(table.schema_arrow.names) if columns else None
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=chosen, use_threads=False)
            rows = (*batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise AttnfieldError(f"{path} cannot be read as Parquet: {cause}") from None
