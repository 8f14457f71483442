"""Outputs that lose nothing: checked before the work starts, and written atomically."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from attnfield.runtime.model_files import ADAPTER_CONFIG, adapter_base, model_files
from attnfield.theory.core.atomic import remove_drafts, replacing, require_file
from attnfield.theory.core.errors import AttnfieldError

__all__ = ["remove_drafts", "replacing", "require_writable", "write_text"]


def require_writable(path: Path, overwrite: bool, inputs: Iterable[Any] = ()) -> None:
    """Fail now for what would otherwise fail after the work is done, or would destroy an input.

    Args:
        path: The file that is about to be written.
        overwrite: Whether it may exist already. It may never be an input, by any name or link.
        inputs: What the job reads, as the user gave it: paths, models' folders, lists of these,
            and anything that lists its `files`, such as a `Corpus`. Other objects are passed over.
    """
    if path.parts[:1] == ("hf:",):
        raise AttnfieldError("attnfield cannot write to the Hub: write a file, and use `hf upload`")
    if path.parts[:1] == ("~",):  # A shell leaves it as it is in --out=~/name.
        raise AttnfieldError(f"{path} would be in a new folder called ~: write your home in full")
    require_file(path)
    if path.exists():
        for file in _input_files(inputs):
            if os.path.exists(file) and path.samefile(file):  # noqa: PTH110 (never raises)
                raise AttnfieldError(
                    f"writing {path} would destroy the input {file}: choose another output"
                )
        if not overwrite:
            raise AttnfieldError(f"{path} exists: replace it with --overwrite (overwrite=True)")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise AttnfieldError(f"cannot write in {path.parent}: {error.strerror}") from error
    remove_drafts(path)  # Now, so that the room they take counts as free.


def _input_files(inputs: Iterable[Any]) -> Iterator[str | Path]:
    for item in inputs:
        if type(item) in (list, tuple):
            yield from _input_files(item)
        elif isinstance(item, str | os.PathLike):
            name = os.path.expanduser(item)  # noqa: PTH111 (Path's raises on an unknown user)
            if os.path.isdir(name):  # noqa: PTH112
                yield from model_files(Path(name))
                base = adapter_base(Path(name, ADAPTER_CONFIG))
                if base and os.path.isdir(base[0]):  # noqa: PTH112
                    yield from model_files(Path(base[0]))
            else:
                yield name
        elif name := getattr(item, "name_or_path", None):
            yield from _input_files([name])
        else:
            yield from getattr(item, "files", ())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
