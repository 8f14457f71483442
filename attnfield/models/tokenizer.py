"""Text to token ids and back, with exactly one start token."""

import json
import re
from functools import cache, cached_property

import numpy as np
import xxhash
lazy from transformers import PreTrainedTokenizerBase
lazy from transformers.convert_slow_tokenizer import bytes_to_unicode

from attnfield.theory.core.errors import AttnfieldError

START_LABEL = "<start>"
_SPELLING_PROBE = "The tokenizer's  spelling of\n\n 1,234 Ünïcode WORDS, unbelievably."
_SURROUNDING = "a"
_LEADS = ("\n", "0", "a")
"""Texts that seldom merge with what follows them."""


@cache
def _byte_of_character() -> dict[str, int]:
    """For the characters in which a byte-level vocabulary is spelled."""
    return {character: number for number, character in bytes_to_unicode().items()}


class Tokenizer:
    """A transformers tokenizer, used in a way that leaves it unchanged."""

    def __init__(self, source: PreTrainedTokenizerBase, vocabulary: int):
        self.source, self.vocabulary = source, vocabulary

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Ids with no special token added."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # Lone surrogates.
        found = self.source(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        if (largest := max(max(ids, default=0) for ids in found)) >= self.vocabulary:
            raise AttnfieldError(
                f"the tokenizer gave id {largest}, but the model has only {self.vocabulary} ids"
            )
        return found

    def continuation(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document, where no space is put before it."""
        for lead in _LEADS:
            before, both = self.encode([lead, lead + text])
            if before and both[: len(before)] == before:
                return both[len(before) :]
        return self.encode([text])[0]

    @cached_property
    def start_token(self) -> int:
        """The tokenizer's own, or else what ends a document. Position 0 is a type apart anyway."""
        source = self.source
        for candidate in (source.bos_token_id, source.eos_token_id, source.pad_token_id):
            if isinstance(candidate, int) and candidate < self.vocabulary:
                return candidate
        return next(iter(self.encode(["\n"])[0]), 0)

    def prompts(self, texts: list[str], start_token: int) -> list[np.ndarray]:
        """The start token and then each text. A text that spells it out does not get two."""
        return [
            np.array(
                ids
                if ids[:1] == [start_token] and self._is_special(ids[0])
                else [start_token, *ids]
            )
            for ids in self.encode(texts)
        ]

    def _is_special(self, token: int) -> bool:
        return token in self.source.all_special_ids

    def label(self, token: int) -> str:
        """The token's text, spaces and all. Part of a character is shown as bytes."""
        return self.utf8(token).decode(errors="backslashreplace")

    def utf8(self, token: int) -> bytes:
        """The token's bytes, which may begin or end inside a character."""
        source = self.source
        try:
            piece = source.convert_ids_to_tokens(token)
        except IndexError, KeyError:  # A model may have more ids than its tokenizer.
            piece = None
        if not isinstance(piece, str):
            return f"<id {token}>".encode()
        byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
        if "MistralCommon" in type(source).__name__:  # It cannot join pieces into text.
            inner = source.tokenizer.instruct_tokenizer.tokenizer
            if hasattr(inner, "id_to_byte_piece") and not inner.is_special(token):  # Tekken.
                return inner.id_to_byte_piece(token)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
        # Alone, a SentencePiece token would lose its leading space.
        text = source.convert_tokens_to_string([_SURROUNDING, piece]).removeprefix(_SURROUNDING)
        if "\ufffd" not in text:
            return text.encode()
        if byte:
            return bytes.fromhex(byte[1])
        byte_of = _byte_of_character()
        is_byte_level = set(piece) <= set(byte_of)
        return bytes(map(byte_of.__getitem__, piece)) if is_byte_level else text.encode()

    def token(self, text: str) -> int:
        """The id whose label is exactly `text`: "Paris" and " Paris" are different tokens."""
        if text in self._id_of_label:
            return self._id_of_label[text]
        other = text[1:] if text.startswith(" ") else " " + text
        hint = f"; {other!r} is one" if other in self._id_of_label else ""
        raise AttnfieldError(f"{text!r} is not a single token of this model{hint}")

    @cached_property
    def _id_of_label(self) -> dict[str, int]:
        ids = range(min(self.vocabulary, len(self.source)))
        # Where a byte and an ordinary token look alike, the later, ordinary one is meant.
        return {self.label(token): token for token in ids}

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary and of how a fixed text is split. Added pad tokens do not count."""
        pieces = self.source.convert_ids_to_tokens(list(range(self.source.vocab_size)))
        spelling = self.source(_SPELLING_PROBE, add_special_tokens=False)["input_ids"]
        return xxhash.xxh3_128_hexdigest(json.dumps([pieces, spelling]).encode())
