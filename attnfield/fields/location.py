"""Where a field's file is, on disk or on the Hub, and where its model's folder is from there."""

import os
import re
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download, parse_hf_uri

from attnfield.theory.core.errors import AttnfieldError, one_line

_ON_HUB = re.compile(r"hf://?(.*)")  # A Path keeps only one of the slashes.


def local_file(path: str | os.PathLike[str]) -> Path:
    """The field's file. `hf://OWNER/REPO[@REVISION]/FILE` is fetched into the Hub's cache."""
    if on_hub := _ON_HUB.fullmatch(Path(path).as_posix()):
        return _download(f"hf://{on_hub[1]}")
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
    if not file.is_file():
        raise AttnfieldError(f"{path}: no such field file")
    return file


def _download(address: str) -> Path:
    try:
        uri = parse_hf_uri(address)
        if not uri.path_in_repo:
            raise ValueError("write a field on the Hub as hf://OWNER/REPO/FILE")
        return Path(
            hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
        )
    # The library passes on whatever its HTTP client raises.
    except Exception as error:
        raise AttnfieldError(f"{address} cannot be fetched: {one_line(error)}") from error


def with_relative_folder(meta: dict[str, Any], path: Path) -> dict[str, Any]:
    """`meta` as the file at `path` holds it. A folder begins with ./ or ../, as no Hub name can."""
    if not Path(folder := meta.get("source") or "").is_absolute():
        return meta
    try:
        steps = Path(os.path.relpath(folder, path.resolve().parent)).as_posix()
    except ValueError:  # On Windows, no relative path leads to another drive.
        return meta | {"source": None}
    return meta | {"source": steps if steps.startswith("../") else f"./{steps}"}


def with_absolute_folder(meta: dict[str, Any], path: Path) -> dict[str, Any]:
    """The `meta` of the file at `path`, in a form that holds wherever the field is saved next."""
    if not (meta.get("source") or "").startswith(("./", "../")):
        return meta
    return meta | {"source": os.path.normpath(path.resolve().parent / meta["source"])}
