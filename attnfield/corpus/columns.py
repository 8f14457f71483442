"""Pick the document out of records with named fields. Where there is doubt, list the fields."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Number
from typing import Any

from attnfield.corpus.conversations import (
    CONVERSATION_EXTRAS,
    CONVERSATION_FIELDS,
    is_conversation,
    read_conversation,
    spelled_list,
)
from attnfield.corpus.documents import IDS_FIELD, MASK_FIELD, Document, is_ids, read_ids
from attnfield.corpus.tables import NUMBER
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError

TEXT_FIELD = "text"
KNOWN_FIELDS = (TEXT_FIELD, *CONVERSATION_FIELDS, IDS_FIELD)
"""Read without being named. Of several in one record, the first is."""

type Keys = tuple[Any, ...]
"""The way from a record to one of its values."""
type Records = Iterable[tuple[str, Any]]

_SAMPLED_RECORDS = 32
_FIELDS_LISTED = 24
_NAME = re.compile(r"\S{1,40}( \S{1,20}){0,2}")
_IDENTIFIER = re.compile(r"(.*[-_ ])?(id|uuid|url)", re.IGNORECASE)
_SPELLED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


def find_field(name: str, fields: Collection[Any]) -> Any:
    """The field called `name`, ignoring case and padding if none matches exactly, or None."""
    if name in fields:
        return name
    return next((f for f in fields if str(f).strip().casefold() == name.casefold()), None)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


class FieldReader:
    """Turns records into documents, and remembers which fields it has read."""

    def __init__(self, text_field: str | None) -> None:
        self.text_field = text_field
        self.read: dict[str, None] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """Of the fields that it looks for."""
        return (self.text_field,) if self.text_field else KNOWN_FIELDS

    def columns(self, available: Collection[str]) -> list[str] | None:
        """The columns that need be loaded, or None if it takes all of them to choose."""
        if self.text_field is None:
            surely = [find_field(name, available) for name in (TEXT_FIELD, IDS_FIELD)]
            wanted = [*KNOWN_FIELDS]
        else:
            wanted = [self.text_field, *(first for first, _ in _cuts(self.text_field))]
            surely = [find_field(name, available) for name in wanted]
        found = [
            find_field(name, available) for name in (*wanted, *CONVERSATION_EXTRAS, MASK_FIELD)
        ]
        return list(dict.fromkeys(filter(None, found))) if any(surely) else None

    def documents(self, records: Records) -> Iterator[Document]:
        """The document of each (place, record), where a record is a mapping or the document."""
        records = iter(records)
        for place, record in records:
            if isinstance(record, Mapping):
                yield from self._from_fields((place, record), records)
            else:
                yield _as_document(place, record)

    def _from_fields(self, first: tuple[str, Mapping], later: Records) -> Iterator[Document]:
        sample = [first]
        if self.text_field is None and _known_keys(first[1]) is None:
            # One record cannot show what the fields hold: its text may be missing.
            sample += islice(later, _SAMPLED_RECORDS)
        locate = self._locator(first[0], [row for _, row in sample if isinstance(row, Mapping)])
        for place, record in chain(sample, later):
            if not isinstance(record, Mapping):
                yield _as_document(place, record)
            elif record:
                if (keys := locate(place, record)) is None:
                    seen = (_known_keys(row) for _, row in sample if isinstance(row, Mapping))
                    usual = next(filter(None, seen), (*self.read, TEXT_FIELD))
                    name = self.text_field or usual[0]
                    raise _choose(place, f"no field {name!r}", [record])
                yield self._document(place, record, keys)

    def _locator(self, place: str, sample: list[Mapping]) -> Callable[[str, Mapping], Keys | None]:
        if (name := self.text_field) is not None:
            return lambda _, record: _named_keys(record, name)
        if any(_known_keys(row) or find_field(TEXT_FIELD, row) for row in sample):
            return lambda _, record: _known_keys(record) or _empty_keys(record)
        only, numeric = _only_keys(place, sample)

        def checked(place: str, record: Mapping) -> Keys | None:
            later = (
                v for keys, v in _leaves(place, record) if keys != only and keys not in numeric
            )
            if any(not _is_empty(value) and _could_be_text(value) for value in later):
                raise _choose(place, "more than one field could be the text", [*sample, record])
            return _named_keys(record, _dotted(only))

        return checked

    def _document(self, place: str, record: Mapping, keys: Keys) -> Document:
        name = _dotted(keys)
        holder: Any = record
        value: Any = record
        for key in keys:
            holder, value = value, None if value is None else value[key]
        if isinstance(value, Mapping):
            raise _choose(place, f"the field {name!r} holds other fields", [record])
        if not _is_empty(value):
            self.read[name] = None
        place, last = f"{place}, field {name!r}", str(keys[-1]).strip().casefold()
        if last == IDS_FIELD or (last != TEXT_FIELD and _spells_turns(value)):
            value = spelled_list(value, place)
        return _as_document(place, value, holder if isinstance(holder, Mapping) else None)


def _as_document(place: str, value: Any, record: Mapping | None = None) -> Document:
    if isinstance(value, str):
        return value
    if is_conversation(value):
        return read_conversation(value, place, record)
    if is_ids(value):
        return read_ids(value, place, spelled_list(record and record.get(MASK_FIELD), place))
    if _is_empty(value):
        return ""
    hint = "; an item of it is named as in turns.0" if record and isinstance(value, list) else ""
    raise AttnfieldError(
        f"{place}: expected text, a conversation or token ids, found {type(value).__name__}{hint}"
    )


def _spells_turns(value: Any) -> bool:
    return isinstance(value, str) and _SPELLED_TURNS.match(value) is not None


def _known_keys(record: Mapping) -> Keys | None:
    """The first known field that holds what its name says: `conversation` may hold an id."""
    for name in KNOWN_FIELDS:
        if (key := find_field(name, record)) is None or _is_empty(value := record[key]):
            continue
        if name not in CONVERSATION_FIELDS or is_conversation(value) or _spells_turns(value):
            return (key,)
    return None


def _empty_keys(record: Mapping) -> Keys | None:
    keys = (find_field(name, record) for name in KNOWN_FIELDS)
    return next(((k,) for k in keys if k is not None and _is_empty(record[k])), None)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or (isinstance(value, list) and not value)


def _named_keys(value: Any, name: str) -> Keys | None:
    """`name` is a field, or a path with dots through fields and the numbers of lists' items."""
    for first, rest in [(name, ""), *_cuts(name)]:
        if isinstance(value, Mapping):
            key = find_field(first, value)
        elif isinstance(value, list) and first.isdecimal() and int(first) < len(value):
            key = int(first)
        else:
            key = None
        if key is None:
            continue
        if not rest or value[key] is None:
            return (key,)
        if (keys := _named_keys(value[key], rest)) is not None:
            return key, *keys
    return None


def _cuts(name: str) -> list[tuple[str, str]]:
    """A field's own name may hold dots."""
    return [(name[:at], name[at + 1 :]) for at, mark in enumerate(name) if mark == "."]


def _only_keys(place: str, sample: list[Mapping]) -> tuple[Keys, set[Keys]]:
    """The one field that could be the text, and the others, which hold numbers or the like."""
    values: dict[Keys, list[Any]] = {}
    for record in sample:
        for keys, value in _leaves(place, record):
            values.setdefault(keys, []).extend([] if _is_empty(value) else [value])
    # A column of numbers may have an "n/a" or a "Total" in it. An empty one may fill up later.
    numeric = {k for k, held in values.items() if 2 * sum(map(_could_be_text, held)) < len(held)}
    found = [keys for keys in values if keys not in numeric]
    held, name = (values[found[0]], str(found[0][-1])) if len(found) == 1 else ([], "")
    is_readable = any(isinstance(value, str) or is_conversation(value) for value in held)
    if not is_readable or _IDENTIFIER.fullmatch(name):
        raise _choose(place, f"no field {TEXT_FIELD!r}", sample)
    if not _NAME.fullmatch(name) or any(NUMBER.fullmatch(str(keys[0])) for keys in values):
        raise _choose(place, "the fields' names look like data, so a header may be missing", sample)
    return found[0], numeric


def _could_be_text(value: Any) -> bool:
    if isinstance(value, str):
        return not NUMBER.fullmatch(value)
    return not isinstance(value, Number) and not hasattr(value, "isoformat")


def _leaves(place: str, record: Mapping, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if len(above) > limits.NESTING:
        raise limits.too_deep(place)
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _leaves(place, value, (*above, key))
        else:
            yield (*above, key), value


def _dotted(keys: Keys) -> str:
    return ".".join(str(key).strip() for key in keys)


def _choose(place: str, problem: str, sample: list[Mapping]) -> AttnfieldError:
    names = dict.fromkeys(_dotted(keys) for row in sample for keys, _ in _leaves(place, row))
    listed = ", ".join(repr(name[:60]) for name in islice(names, _FIELDS_LISTED)) or "none"
    more = f" and {len(names) - _FIELDS_LISTED} more" if len(names) > _FIELDS_LISTED else ""
    return AttnfieldError(
        f"{place}: {problem}; choose one with --text-field (fields: {listed}{more})"
    )
