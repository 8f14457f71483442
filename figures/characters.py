"""Tokens as a reader sees them, although a tokenizer may cut inside a character."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import regex

# An accent, a skin tone or a joined emoji belongs to its neighbour. CR LF stays two.
_CHARACTER = regex.compile(r"\r|\X")


class Spelling(NamedTuple):
    """How one token reads."""

    text: str
    """The characters that end in it. A prompt's tokens join up to its text."""
    name: str
    """Every character that it has a byte of."""
    part: str
    """Such as "part 1 of 2" if it has only some of a character's bytes, and otherwise empty."""


def whole_characters(tokens: Sequence[bytes]) -> list[Spelling]:
    r"""Spell neighbouring tokens. A byte that makes no character with them reads as `\xe2`.

    Args:
        tokens: the UTF-8 bytes of each.
    """
    ends, offset = list(accumulate(map(len, tokens))), 0
    texts, names, parts = ([""] * len(tokens) for _ in range(3))
    for character in _CHARACTER.findall(b"".join(tokens).decode(errors="surrogateescape")):
        raw = character.encode(errors="surrogateescape")
        first, last = bisect_right(ends, offset), bisect_right(ends, offset + len(raw) - 1)
        shown, offset = raw.decode(errors="backslashreplace"), offset + len(raw)
        texts[last] += shown
        for token in range(first, last + 1):
            names[token] += shown
            if first < last:
                part = f"part {token - first + 1} of {last - first + 1}"
                parts[token] += f", then {part}" if parts[token] else part
    return list(map(Spelling, texts, names, parts, strict=True))
