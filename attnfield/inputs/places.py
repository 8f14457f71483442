"""Places in a prompt: by token index, by name, or by a piece of the text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError

LAST, PROMPT, GENERATED = "last", "prompt", "generated"
"""The places that every prompt has, unless it gives these names to its own."""


class Piece(NamedTuple):
    """The tokens that spell `text`."""

    text: str
    occurrence: int | None = None
    """1 for the first and -1 for the last. With None, there must be only one."""


type Place = int | str | Piece
"""A string is the name of a place or, where no place has that name, a piece of the text."""
type Positions = int | str | Mapping[str, Any] | Iterable[Any] | None
_LONGEST_RUN = 8


def as_places(given: Positions) -> list[Place] | None:
    """One place or several, as a list. None, which means everywhere, stays None."""
    items: Any = given.tolist() if hasattr(given, "tolist") else given  # type: ignore[union-attr]
    if items is None:
        return None
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping | Piece):
        return [as_place(items)]
    items = list(islice(items, limits.INDICES + 1))
    if not 0 < len(items) <= limits.INDICES:
        raise AttnfieldError(f"--positions must list from 1 to {limits.INDICES:,} places")
    return [as_place(item) for item in items]


def as_place(given: Any) -> Place:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Integral) and not isinstance(given, bool):
        return int(given)
    if isinstance(given, float) and given.is_integer():  # As a table with gaps holds its indices.
        return int(given)
    if isinstance(given, str) and given:
        return given
    if isinstance(given, Mapping) and "text" in given and set(given) <= set(Piece._fields):
        given = Piece(**given)
    if is_piece(given) and given[0] and given[1] != 0:
        return Piece(*given)
    raise AttnfieldError(
        f"{given!r} is not a place: give a token index, a name, a piece of the text, or a piece "
        'with its occurrence counted from 1, as in [" John", 2]'
    )


def is_piece(given: Any) -> bool:
    """Whether it is a text and an occurrence."""
    if not isinstance(given, list | tuple) or len(given) != 2:
        return False
    return isinstance(given[0], str) and isinstance(given[1], Integral | None)


class Spelling:
    """The text of token ids, from the transformers tokenizer that `source` gives when asked."""

    def __init__(self, source: Callable[[], Any]):
        self._source = source
        self._known: dict[tuple[int, ...], str] = {}

    def runs(self, ids: Sequence[int]) -> Iterator[tuple[str, int]]:
        """The shortest runs that end in a whole character, each with its number of tokens."""
        run: tuple[int, ...] = ()
        for index, token in enumerate(ids, 1):
            run += (int(token),)
            text = self._known[run] if run in self._known else self._decode(run)
            if not text.endswith("\ufffd") or len(run) == _LONGEST_RUN or index == len(ids):
                yield text, len(run)
                run = ()

    def _decode(self, run: tuple[int, ...]) -> str:
        # Alone, a SentencePiece token would lose its leading space.
        source = self._source()
        before = source.encode("a", add_special_tokens=False)
        alone, joined = (
            source.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (before, [*before, *run])
        )
        return self._known.setdefault(run, joined.removeprefix(alone))


class Locator:
    """Finds places among one prompt's `ids`, of which the text begins at index `first`."""

    def __init__(self, ids: Any, first: int, spelling: Spelling, named: Mapping[str, list[Place]]):
        self.ids, self.first, self._spelling = ids, first, spelling
        self.named = {
            name: self.find([Piece(p) if isinstance(p, str) else p for p in places])
            for name, places in named.items()
        }

    def find(self, places: Iterable[Place]) -> list[int]:
        """The sorted positions of some places, with the start token as 0."""
        return sorted({*self._find(place) for place in places})

    def _find(self, place: Place) -> Iterable[int]:
        length = len(self.ids)
        if isinstance(place, int):
            if not -length <= place < length:
                raise AttnfieldError(f"position {place} does not fit a prompt of {length} tokens")
            return [place % length]
        if isinstance(place, Piece):
            return self._occurrence(place)
        known = {LAST: [length - 1], PROMPT: range(self.first, length), GENERATED: [], **self.named}
        if place in known:
            return known[place]
        names = ", ".join(known)
        return self._occurrence(Piece(place), f", and is not the name of a place ({names})")

    def _occurrence(self, piece: Piece, hint: str = "") -> range:
        found = self._occurrences(piece.text)
        count, wanted = len(found), piece.occurrence
        if not found:
            raise AttnfieldError(f"{piece.text!r} does not occur in the prompt{hint}")
        if wanted is None and count > 1:
            raise AttnfieldError(
                f"{piece.text!r} occurs {count} times in the prompt: say which, "
                f"as in [{piece.text!r}, {count}]"
            )
        if wanted is not None and abs(wanted) > count:
            raise AttnfieldError(f"{piece.text!r} has no occurrence {wanted}: there are {count}")
        return found[0 if wanted is None else wanted - (wanted > 0)]

    def _occurrences(self, piece: str) -> list[range]:
        """Those that fill their tokens, so that " Ann" is not found in " Anna". Else any."""
        runs, owners, position = list(self._spelling.runs(self.ids[self.first :])), [], self.first
        for spelling, tokens in runs:
            owners += [(position, position + tokens, spelling)] * len(spelling)
            position += tokens
        whole: list[range] = []
        partial: list[range] = []
        for match in re.finditer(re.escape(piece), "".join(spelling for spelling, _ in runs)):
            touched = list(dict.fromkeys(owners[match.start() : match.end()]))
            fills = "".join(spelling for *_, spelling in touched).strip() == piece.strip()
            (whole if fills else partial).append(range(touched[0][0], touched[-1][1]))
        return whole or partial
