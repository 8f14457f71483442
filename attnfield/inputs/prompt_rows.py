"""Prompts as users write them, checked before any model is loaded."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, overload

lazy from pyarrow.parquet import read_schema

from attnfield import defaults
from attnfield.corpus import read_rows
from attnfield.corpus.columns import find_field, is_missing
from attnfield.corpus.conversations import (
    CONVERSATION_FIELDS,
    Conversation,
    is_conversation,
    read_conversation,
    spelled_list,
)
from attnfield.corpus.documents import MASK_FIELD, TokenIds, read_ids
from attnfield.corpus.files import JSON_SUFFIXES, TABLE_SUFFIXES, format_suffix
from attnfield.corpus.records import numbered
from attnfield.inputs.places import Place, as_place, as_places, is_piece
from attnfield.theory.core.errors import AttnfieldError
lazy from attnfield.inputs.prompts import model_inputs

_BODIES = ("text", *CONVERSATION_FIELDS, "input_ids")
EXTRAS = ("answer", "wrong", "contrast", "at")
_FILE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
_PLACE_COLUMN = "at."

type Body = str | Conversation | TokenIds
type Answer = str | int


class PromptRow(NamedTuple):
    origin: str
    """Where it was read, for error messages."""
    given: dict[str, Any]
    body: Body
    answer: list[Answer]
    wrong: list[Answer]
    listed: bool
    """Whether `answer` or `wrong` was given as a list."""
    contrast: Body | None
    at: dict[str, list[Place]]


class Prompts(Sequence[dict[str, Any]]):
    """Prompts of any lengths, each with optional answers, a contrast and named places.

    Args:
        rows: a JSON Lines, JSON, CSV, TSV or Parquet file, a data frame, or a list. An item is a
            text, a conversation, or a dict with `text`, `messages` or `input_ids` and any of the
            four fields below. Other fields are kept for a metric of your own.
        answer: the exact text that should follow, or a list of such texts.
        wrong: the same, for what should not.
        contrast: a counterfactual prompt of the same length in tokens.
        at: places by name. Each is a token index, a piece of the text, a piece with its
            occurrence such as [" John", 2], or a list of these.
        encoding: of a text file.

    Each of the four keywords takes a list with an entry for each prompt, or one entry for all.

    Examples:
        >>> text = "When Mary and John went out, John gave it to"
        >>> asked = af.Prompts([text], answer=" Mary", wrong=" John", at={"S2": [" John", 2]})
        >>> af.deviation_vectors(field, asked, positions="S2").sites.token.tolist()
        [' John']
    """

    def __init__(
        self,
        rows: Any,
        *,
        answer: Any = None,
        wrong: Any = None,
        contrast: Any = None,
        at: Any = None,
        encoding: str = defaults.ENCODING,
    ):
        self.files: list[Path] = [Path(rows).expanduser()] if names_file(rows) else []
        entries = list(
            read_rows(self.files[0], encoding, (*_BODIES, *EXTRAS))
            if self.files
            else numbered("the prompts", _items(rows))
        )
        if not entries:
            raise AttnfieldError(f"there are no prompts{''.join(f' in {f}' for f in self.files)}")
        given = dict(zip(EXTRAS, (answer, wrong, contrast, at), strict=True))
        columns = {k: _column(k, v, len(entries)) for k, v in given.items() if v is not None}
        self.parsed = [
            _parse(origin, _as_record(origin, item) | {k: v[index] for k, v in columns.items()})
            for index, (origin, item) in enumerate(entries)
        ]

    def __len__(self) -> int:
        return len(self.parsed)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> Prompts: ...

    def __getitem__(self, index: int | slice) -> dict[str, Any] | Prompts:
        if isinstance(index, slice):
            return Prompts([row.given for row in self.parsed[index]])
        return self.parsed[index].given

    def __repr__(self) -> str:
        return f"<Prompts: {len(self):,}>"

    def tokenize(self, field: Any, padding_side: str = "right", **options: Any) -> Any:
        """`input_ids` and `attention_mask` for the model, with one start token in each row.

        Args:
            field: a field or its path.
            padding_side: "left" for generation, and to have each prompt's end at index -1.
            **options: `model` and `tokenizer`, where the field names none.
        """
        return model_inputs(self, field, padding_side, **options)


def names_file(given: Any) -> bool:
    """A lone string is a prompt, unless it has a table's suffix and is a file or has no space."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if not given.strip() or format_suffix(Path(given)) not in _FILE_SUFFIXES:
        return False
    return len(given.split()) == 1 or os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113


def describes_prompts(given: Any, encoding: str = defaults.ENCODING) -> bool:
    """Whether the first row of a list, a frame or a file has answers, a contrast or places."""
    first: Any = getattr(given, "columns", ())
    if isinstance(given, list | tuple) and given:
        first = given[0]
    elif isinstance(columns := getattr(given, "column_names", None), list):
        first = dict.fromkeys(columns)
    elif isinstance(given, Mapping):
        first = given
    elif names_file(given) and (path := Path(given).expanduser()).is_file():
        with suppress(AttnfieldError, OSError, ValueError):  # The corpus's reader will say why.
            if format_suffix(path) == ".parquet":
                first = dict.fromkeys(read_schema(path).names)
            else:
                _, first = next(read_rows(path, encoding, _BODIES), ("", ()))
    has_names = isinstance(first, Mapping) or hasattr(given, "columns")
    names = {str(name).lower().partition(".")[0] for name in first} if has_names else set()
    return not (names.isdisjoint(_BODIES) or names.isdisjoint(EXTRAS))


def _items(rows: Any) -> Iterable[Any]:
    if hasattr(rows, "iterrows"):
        return rows.to_dict("records")
    if isinstance(rows, str | Mapping) or is_conversation(rows):
        return [rows]
    if not isinstance(rows, Iterable):
        raise AttnfieldError(f"prompts are texts, rows or a file, not {type(rows).__name__}")
    return rows


def _column(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str | Mapping | Integral):
        return [values] * count
    if len(values := list(values)) != count:
        raise AttnfieldError(f"{name} has {len(values)} entries for {count} prompts")
    return values


def _as_record(origin: str, item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Iterable):
        return {"messages" if is_conversation(item) else "input_ids": item}
    raise AttnfieldError(f"{origin}: a prompt is a text, a conversation or a row, not {item!r}")


def _parse(origin: str, record: dict[str, Any]) -> PromptRow:
    keys = {name: find_field(name, record) for name in (*_BODIES, *EXTRAS)}
    found = {name: record[key] for name, key in keys.items() if not _absent(record.get(key))}
    if (kind := next((name for name in _BODIES if name in found), None)) is None:
        if empty := [name for name in _BODIES if keys[name] is not None]:
            raise AttnfieldError(f"{origin}: the {empty[0]!r} is empty")
        fields = ", ".join(repr(key) for key in record) or "none"
        raise AttnfieldError(f"{origin}: needs a 'text' or 'messages' (its fields: {fields})")
    _refuse_misspelling(origin, record, [name for name in EXTRAS[:3] if keys[name] is None])
    sides = [_cell(origin, found.get(name, [])) for name in ("answer", "wrong")]
    answer, wrong = (_answers(origin, side, kind == "input_ids") for side in sides)
    if wrong and not answer:
        raise AttnfieldError(f"{origin}: 'wrong' needs an 'answer' beside it")
    listed = any(isinstance(side, list) and len(side) > 0 for side in sides)
    contrast = _body(origin, kind, found["contrast"], record) if "contrast" in found else None
    body, at = _body(origin, kind, found[kind], record), _at(origin, found.get("at", {}), record)
    return PromptRow(origin, record, body, answer, wrong, listed, contrast, at)


def _absent(value: Any) -> bool:
    return value == "" if isinstance(value, str) else is_missing(value)


def _refuse_misspelling(origin: str, record: dict[str, Any], lacking: list[str]) -> None:
    """A field such as "answers" would be passed over, and another metric used in silence."""
    for key in record:
        if meant := get_close_matches(str(key).casefold(), lacking, 1, 0.85):
            raise AttnfieldError(f"{origin}: the field {key!r} must be called {meant[0]!r}")


def _cell(origin: str, value: Any) -> Any:
    """A table's cell may spell a list. Other text that begins with a bracket stays text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and value.startswith(('["', "['")) and value.endswith("]"):
        return spelled_list(value, origin)
    return list(value) if isinstance(value, tuple | set | range) else value


def _answers(origin: str, value: Any, may_be_ids: bool) -> list[Answer]:
    answers = value if isinstance(value, list) else [value]
    for answer in answers:
        if not (isinstance(answer, str) and answer) and not (may_be_ids and type(answer) is int):
            raise AttnfieldError(
                f'{origin}: an answer is the exact text that follows, such as " 7", not {answer!r}'
            )
    return answers


def _body(origin: str, kind: str, value: Any, record: dict[str, Any]) -> Body:
    if kind == "input_ids":
        return read_ids(spelled_list(value, origin), origin, record.get(MASK_FIELD))
    if kind != "text" or is_conversation(value):
        return read_conversation(value, origin, record)
    if not isinstance(value, str):
        raise AttnfieldError(f"{origin}: a prompt must be text, not {type(value).__name__}")
    return value


def _at(origin: str, at: Any, record: dict[str, Any]) -> dict[str, list[Place]]:
    if isinstance(at, str) and at.lstrip().startswith("{"):
        (at, *_) = spelled_list(f"[{at}]", origin)
    if not isinstance(at, Mapping):
        raise AttnfieldError(f"{origin}: 'at' must map names to places, as in {{\"end\": -1}}")
    places = {**at, **dict(_place_columns(origin, record))}
    try:
        return {
            str(name): [as_place(place)] if is_piece(place) else as_places(place) or []
            for name, place in places.items()
            if not _absent(place)
        }
    except AttnfieldError as error:
        raise AttnfieldError(f"{origin}: {error}") from None


def _place_columns(origin: str, record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A table may give each place a column, such as `at.S2`. A bare number there is an index."""
    for key, cell in record.items():
        if str(key).lower().startswith(_PLACE_COLUMN):
            is_index = isinstance(cell, str) and re.fullmatch(r"-?\d+(\.0)?", cell)
            yield key[len(_PLACE_COLUMN) :], float(cell) if is_index else _cell(origin, cell)
