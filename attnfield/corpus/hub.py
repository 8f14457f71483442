"""Stream a data set through the `datasets` library: from the Hub, or as `save_to_disk` left it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

lazy import datasets

from attnfield.corpus.files import is_saved_data_set
from attnfield.theory.core.errors import AttnfieldError, one_line

HUB_PREFIX = "hf://"
_HUB_FORM = "datasets/"
_SHORT = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^:@]+))?(?:@(?P<split>[^:@]+))?")
_LONG = re.compile(
    r"(?P<name>/[^:@]+|[^:@/]+(?:/[^:@/]+)?)(?::(?P<config>[^:@/]+))?"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^:@/]+|[^:@/]+))?(?:/(?P<files>.*))?"
)
_OPTIONS = ("config", "split", "revision")


class HubSpec(NamedTuple):
    name: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    files: str | None = None
    """A file or a pattern within the data set."""

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)  # noqa: PTH112 (never raises)


def parse_spec(spec: str) -> HubSpec:
    """`hf://NAME[:CONFIG][@SPLIT]`, or the Hub's own `hf://datasets/NAME[@REVISION][/FILES]`.

    Either may end in `?config=...&split=...&revision=...`.
    """
    address, _, query = spec.removeprefix(HUB_PREFIX).partition("?")
    found = (_LONG if address.startswith(_HUB_FORM) else _SHORT).fullmatch(
        address.removeprefix(_HUB_FORM)
    )
    if found is None:
        raise AttnfieldError(
            f"{spec}: write a data set as {HUB_PREFIX}NAME[:CONFIG][@SPLIT] or "
            f"{HUB_PREFIX}{_HUB_FORM}NAME[@REVISION][/FILES]"
        )
    parts = {key: value for key, value in found.groupdict().items() if value}
    for option in filter(None, query.split("&")):
        key, _, value = option.partition("=")
        if key not in _OPTIONS or not value or key in parts:
            raise AttnfieldError(
                f"{spec}: after ? come config=, split= and revision=, each once, not {option!r}"
            )
        parts[key] = value
    if "revision" in parts:
        parts["revision"] = unquote(parts["revision"])
    parsed = HubSpec(**parts)
    if parsed.revision and parsed.is_local:  # The library would ignore it.
        raise AttnfieldError(f"{parsed.name} is a folder, which has no revision")
    return parsed


def hub_records(spec: str) -> Iterator[tuple[str, Any]]:
    name, config, split, revision, files = parsed = parse_spec(spec)
    if parsed.is_local and is_saved_data_set(Path(name)):
        yield from saved_records(Path(name), split)
        return
    # A bare name is a folder, all of whose files are meant.
    if files is not None and not re.search(r"[.*]", files.rpartition("/")[2]):
        files = f"{files.rstrip('/')}/**"
    with _reading(spec):
        splits = datasets.load_dataset(
            name, config, data_files=files, revision=revision, streaming=True
        )
        yield from _rows(spec, _one_split(splits, split, "end the name with ?split= and"))


def saved_records(folder: Path, split: str | None = None) -> Iterator[tuple[str, Any]]:
    """The rows are mapped from disk, and not loaded."""
    with _reading(str(folder)):
        saved = datasets.load_from_disk(str(folder.resolve()))
        splits = saved if isinstance(saved, Mapping) else {"train": saved}
        rows = _one_split(splits, split, "name the folder within it of").with_format(None)
        yield from _rows(str(folder), rows)


def _one_split(splits: Mapping[str, Any], split: str | None, remedy: str) -> Any:
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise LookupError(f"no split {split!r}; {remedy} one of {', '.join(splits)}")
    return splits[split]


def _rows(name: str, rows: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    # The library passes on whatever its HTTP client, file systems and parsers raise.
    except Exception as error:
        raise AttnfieldError(f"{name} cannot be read: {one_line(error)}") from error
