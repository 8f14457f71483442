"""Find corpus files, and read them as text."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any

from attnfield.theory.core.errors import AttnfieldError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
CORPUS_SUFFIXES = (".txt", ".text", ".md", ".rst", *RECORD_SUFFIXES)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_OFFICE_SUFFIXES = (".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods")
_BOILERPLATE = ("readme", "license", "licence")

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


def format_suffix(path: Path) -> str:
    """The suffix that gives the format: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise AttnfieldError(
            f"--encoding {encoding} is not a text encoding; try utf-8, utf-16 or cp1252"
        ) from None


def check_file(path: Path) -> None:
    if not path.exists():
        raise AttnfieldError(f"{path}: no such file or folder")
    if format_suffix(path) in _ARCHIVE_SUFFIXES:
        raise AttnfieldError(f"{path} is an archive; unpack it and pass what it holds")
    if format_suffix(path) in _OFFICE_SUFFIXES:
        raise AttnfieldError(f"{path} is not plain text; export it as text or CSV")
    if format_suffix(path) == ".arrow":
        raise AttnfieldError(f"{path} is part of a saved data set; name its folder")


def is_saved_data_set(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).is_file() for name in names) for names in marks)


def find_files(path: Path) -> list[Path]:
    """The file itself, whatever its name, or the corpus files under a folder in name order.

    The folder of a saved data set counts as one file.
    """
    if not path.is_dir():
        check_file(path)
        return [path]
    files = sorted(_walk(path))
    if not files:
        raise AttnfieldError(
            f"{path} holds no corpus files ({' '.join(CORPUS_SUFFIXES)}); "
            "to read other files as text, name them directly"
        )
    return files


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise AttnfieldError(f"{error.filename} cannot be read: {error.strerror}")

    for folder, subfolders, names in os.walk(root, onerror=refuse):
        if is_saved_data_set(Path(folder)):
            subfolders.clear()
            yield Path(folder)
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            path = Path(folder, name)
            stray = name.startswith(".") or path.stem.lower() in _BOILERPLATE
            if not stray and format_suffix(path) in CORPUS_SUFFIXES:
                yield path


def read_lines(path: Path, encoding: str, limit: int = -1) -> Iterator[str]:
    """Lines without a BOM and with LF ends. One longer than `limit` comes in pieces."""
    opener = _DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain.open("rb"))
    number = 1
    try:
        with io.TextIOWrapper(opener(path), encoding=encoding) as stream:
            while line := stream.readline(limit):
                # Binary files and UTF-16 can be valid UTF-8, but text has no NUL.
                if "\0" in line:
                    raise UnicodeError("it holds a NUL character")
                yield line.removeprefix("\ufeff")
                number += line.endswith("\n")
    except UnicodeError as error:
        reason = str(error)
        if isinstance(error, UnicodeDecodeError):
            reason = error.reason
            number += error.object.count(b"\n", 0, error.start)
        raise AttnfieldError(
            f"{path}, line {number}: not {encoding} text ({reason}); if it is text, "
            "name its encoding with --encoding (such as cp1252 or utf-16)"
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AttnfieldError(f"{path} cannot be read: {cause}") from None
