"""The description at the head of a field file. Reading it needs neither torch nor the tables."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from safetensors import SafetensorError, safe_open

from attnfield.fields.location import local_file
from attnfield.theory.core.errors import AttnfieldError

FORMAT, FORMAT_VERSION = "attnfield", 2
_OWN_CHECKSUM = "header_checksum"


class Header(NamedTuple):
    meta: dict[str, Any]
    """With the file's `format_version`."""
    checksums: dict[str, str] | None
    """By tensor name. Version 1 has none."""


def header_for(meta: dict[str, Any], checksums: dict[str, str]) -> dict[str, str]:
    """The safetensors metadata of a file in the current version."""
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "meta": json.dumps({key: meta[key] for key in meta if key != "format_version"}),
        "checksums": json.dumps(checksums),
    }
    return {**header, _OWN_CHECKSUM: _checksum(header)}


def read_header(path: Path) -> Header:
    """The header of the file at `path`, checked."""
    try:
        with safe_open(path, framework="numpy") as file:
            header, names = file.metadata() or {}, set(file.keys())
        if header.get("format") != FORMAT and _OWN_CHECKSUM not in header:
            raise AttnfieldError(f"{path} is a safetensors file, but not an attnfield field")
        version = int(header["format_version"])
        if version > FORMAT_VERSION:
            raise AttnfieldError(
                f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
                "attnfield reads: upgrade attnfield"
            )
        checksums = None
        if version != 1 or _OWN_CHECKSUM in header:
            checksums = json.loads(header["checksums"])
            if header.pop(_OWN_CHECKSUM) != _checksum(header) or names != set(checksums):
                raise AttnfieldError(f"{path} is damaged: its header fails its checksum")
        return Header({**json.loads(header["meta"]), "format_version": version}, checksums)
    except AttnfieldError:
        raise
    except (SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise AttnfieldError(f"{path} is truncated, damaged or not a field ({error})") from error


def info(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The model, corpus and settings of a saved field.

    Args:
        path: The field's file, or `hf://OWNER/REPO/FILE` for one on the Hub.

    Examples:
        >>> field.save("pythia.field")
        >>> af.info("pythia.field")["context"]
        128
    """
    return read_header(local_file(path)).meta


def _checksum(header: dict[str, str]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(header, sort_keys=True).encode())
