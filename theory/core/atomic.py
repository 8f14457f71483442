"""Writing a file so that a failure or a kill leaves the earlier one whole."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import psutil

from attnfield.theory.core.errors import AttnfieldError

_NAME_CHARS = 48
"""Of the file's name in its draft's, which must fit in 255 bytes."""

_writing: set[str] = set()
"""The drafts of this process. In a container, a killed one may have had the same id."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is on disk.

    Every file that the library writes goes through here. A link is followed, and a file that is
    replaced keeps its permissions.

    Args:
        path: The file to write. Missing folders are made.
    """
    require_file(path)
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(target)
        with _draft_folder(target) as folder:
            draft = folder / target.name
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)  # A writer may have made a file of its own.
            draft.replace(target)
    except OSError as error:
        raise AttnfieldError(f"cannot write {path}: {error.strerror or error}") from error


def require_file(path: Path) -> None:
    """Refuse a folder, a device or a pipe, which a rename would destroy."""
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not an ordinary file"
        raise AttnfieldError(f"{path} is {kind}: name a file")


def remove_drafts(path: Path) -> None:
    """Clear up after processes that were killed while they wrote `path`."""
    path = path.resolve()
    prefix = _draft_prefix(path)
    for folder in path.parent.glob(f"{glob.escape(prefix)}*"):
        writer = folder.name.removeprefix(prefix).partition("-")[0]
        if writer.isdecimal() and not _is_writing(int(writer), folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_writing(process: int, folder: Path) -> bool:
    if process == os.getpid():
        return folder.name in _writing
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:_NAME_CHARS]}.draft-"


@contextmanager
def _draft_folder(path: Path) -> Iterator[Path]:
    """A folder, so that it also holds whatever temporary files a writer puts beside its own."""
    folder = path.with_name(f"{_draft_prefix(path)}{os.getpid()}-{os.urandom(4).hex()}")
    _writing.add(folder.name)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _writing.remove(folder.name)
