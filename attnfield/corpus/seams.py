"""Tokenise a document chunk by chunk, and get the ids that it has as a whole.

A tokenizer treats the start of its input specially: many put a space in front. So each chunk is
tokenised behind the text that leads up to it, whose own ids are then taken off again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from attnfield.corpus.chunks import LEAD_CHARS, document_chunks
from attnfield.corpus.documents import Text

type Encode = Callable[[list[str]], list[list[int]]]

_SEPARATOR = "\n\n"
_BEFORE_DOCUMENT = "0"
"""Stands for the document before, which a split may change. No token joins it to a line end."""


class Chunk(NamedTuple):
    text: str
    lead: str
    opens: bool
    """Whether it is the first of its document."""

    def at_start(self) -> Chunk:
        """As the first of the whole corpus, which has no blank line in front."""
        return Chunk(self.text.removeprefix(_SEPARATOR), "", self.opens)


def text_chunks(document: Text) -> Iterator[Chunk]:
    before = None
    for text in document_chunks(document):
        if before is None:
            yield Chunk(_SEPARATOR + text, _BEFORE_DOCUMENT, True)
        else:
            yield Chunk(text, before[-LEAD_CHARS:], False)
        before = text


def encode_chunks(encode: Encode, chunks: Sequence[Chunk], before: list[int]) -> list[list[int]]:
    """Each chunk's ids. Where a token spans a cut, its first part is taken off the chunk before.

    Args:
        encode: A batch tokenizer that adds no special tokens.
        chunks: Consecutive chunks.
        before: The last ids of the chunk before the first. It is shortened in place, if need be.
    """
    leads = list(dict.fromkeys(chunk.lead for chunk in chunks if chunk.lead))
    encoded = encode([*leads, *(chunk.lead + chunk.text for chunk in chunks)])
    alone, found = dict(zip(leads, encoded, strict=False)), []
    for chunk, ids in zip(chunks, encoded[len(leads) :], strict=True):
        lead = alone.get(chunk.lead, [])
        shared = next((n for n, token in enumerate(lead) if ids[n : n + 1] != [token]), len(lead))
        changed = lead[shared:]
        if changed and (chunk.opens or not shared or before[-len(changed) :] != changed):
            # The lead is all one word, so it says nothing of where tokens begin.
            ids = encode([chunk.text])[0]
        else:
            del before[len(before) - len(changed) :]
            ids = ids[shared:]
        found.append(before := ids)
    return found
