"""A corpus as a model reads it: windows of ids, from text, from conversations, or ready-made."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from attnfield import defaults
from attnfield.corpus import Corpus
from attnfield.corpus.copies import row_labels
from attnfield.corpus.rows import by_length
from attnfield.corpus.splitting import split_rows
from attnfield.corpus.spooled import SpooledCorpus
from attnfield.corpus.spooling import spool_documents
from attnfield.fields.binding import BoundField
from attnfield.inputs.ids import (
    as_windows,
    id_rows,
    is_token_array,
    is_token_batch,
    padded,
    token_array,
)
from attnfield.inputs.row_encoding import RowEncoder
from attnfield.models.source import ModelSource
from attnfield.models.tokenizer import Tokenizer
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.windows import PADDING, Windows


@dataclass(frozen=True)
class TokenisedCorpus:
    """Token ids that can be split by document, or by row if they came as windows."""

    name: str
    ids: SpooledCorpus | np.ndarray
    context: int
    start_token: int | None
    text_field: str | None = None
    files: Collection[Path] = ()
    """That it was read from."""
    used_tokenizer: bool = False
    independent_rows: bool = False
    """Whether an array's rows are separate draws, so that equal ones are not copies."""

    @property
    def tokens_per_window(self) -> int:
        """In one that is full."""
        return self.context - (self.start_token is not None)

    @property
    def window_count(self) -> int:
        return len(self.ids)

    @property
    def tokens(self) -> int:
        """Of text, in the windows: neither start tokens nor padding."""
        if isinstance(self.ids, np.ndarray):
            return int(_text_lengths(self.ids, self.start_token).sum())
        return self.ids.tokens

    @property
    def has_rows(self) -> bool:
        """Whether some windows begin where a conversation or a record of ids does."""
        return not isinstance(self.ids, np.ndarray) and len(self.ids.rows) > 0

    @property
    def meta(self) -> dict[str, Any]:
        """What a result or a field records of its corpus."""
        return {"corpus": self.name, "text_field": self.text_field}

    def windows(self) -> Windows:
        if isinstance(self.ids, np.ndarray):
            return self.ids[_batch_order(self.ids)]
        return self.ids.windows()

    def documents(self) -> np.ndarray:
        """A label for each window's document, [windows]. Copies share one."""
        if isinstance(self.ids, np.ndarray):
            return self._row_labels(self.ids)[_batch_order(self.ids)]
        return self.ids.documents()

    def require_windows(self, least: int, purpose: str) -> None:
        if self.window_count >= least:
            return
        if isinstance(self.ids, np.ndarray) or self.ids.text.tokens == 0:
            raise AttnfieldError(
                f"the corpus is too short: {purpose} needs {least} conversations or rows of ids, "
                f"and it gave {self.window_count}"
            )
        raise AttnfieldError(
            f"the corpus is too short: it gave {self.ids.text.tokens:,} tokens, and {purpose} "
            f"needs {least} windows of {self.tokens_per_window:,}; "
            "give more text or lower --context"
        )

    def split(
        self, windows: int, seed: int, *, keep_places: bool = False
    ) -> tuple[TokenisedCorpus, TokenisedCorpus]:
        """(the rest, `windows` windows of other documents)

        Args:
            windows: How many to take.
            seed: Chooses the documents.
            keep_places: Leave the rest's tokens at the positions that they have in the whole.
        """
        parts: tuple[SpooledCorpus | np.ndarray, ...]
        if isinstance(self.ids, np.ndarray):
            parts = tuple(
                self.ids[rows] for rows in split_rows(self._row_labels(self.ids), windows)
            )
        else:
            parts = self.ids.split(windows, seed, keep_places)
        return replace(self, ids=parts[0]), replace(self, ids=parts[1])

    def halves(
        self, least_windows: int, purpose: str, seed: int
    ) -> tuple[TokenisedCorpus, TokenisedCorpus]:
        """Two texts of about equal length, from different documents."""
        self.require_windows(least_windows, purpose)
        return self.split(self.window_count // 2, seed)

    def _row_labels(self, windows: np.ndarray) -> np.ndarray:
        return np.arange(len(windows)) if self.independent_rows else row_labels(windows)


def checked(corpus: Any) -> Any:
    """The corpus, once a missing file or field has had its error: before a model loads."""
    return corpus if _is_ready(corpus) else Corpus.of(corpus).checked()


def tokenise(
    corpus: Any,
    source: ModelSource,
    context: int | None,
    max_tokens: int | None,
    seed: int,
    tokenizer: Callable[[], Tokenizer] | None = None,
) -> TokenisedCorpus:
    """Read `corpus` as the model `source` does.

    Args:
        corpus: Whatever `Corpus` takes. An array [windows, T] of ids is taken as it is, start
            tokens included, and a tokenizer's output is such an array.
        source: The model.
        context: The length of a window. By default that of the ids, or else the usual one.
        max_tokens: The most tokens of text to read.
        seed: Draws a sample of the sources, where there are too many for `max_tokens`.
        tokenizer: Gives the tokenizer, if one turns out to be needed. By default the model's.
    """
    if isinstance(corpus, TokenisedCorpus):
        return corpus
    limits.counted("--seed", seed, limits.SEED, least=0)
    if _is_ready(corpus):
        return _with_padding_checked(_from_ids(corpus, source, context, max_tokens), source)
    if context is None:
        context = min(defaults.CONTEXT, source.max_context or defaults.CONTEXT)
    source.require_context(context)
    context = limits.counted("--context", context, limits.CONTEXT, least=2)
    corpus, needed = Corpus.of(corpus), cache(tokenizer or (lambda: source.tokenizer))
    rows, start = RowEncoder(source, needed, context), source.start_token
    parts = spool_documents(
        corpus, lambda texts: needed().encode(texts), rows, context, start, max_tokens, seed
    )
    rows.report()
    read = corpus.field_read, corpus.files, needed.cache_info().currsize > 0
    text = TokenisedCorpus(corpus.name, SpooledCorpus(*parts), context, start, *read)
    return _with_padding_checked(text, source)


def tokenise_for(
    bound: BoundField, corpus: Any, max_tokens: int | None, seed: int, context: int | None = None
) -> TokenisedCorpus:
    """Windows as long as the field's, or shorter."""
    fitted = bound.field.mean_field.context
    if context is not None and context > fitted:
        raise AttnfieldError(f"--context {context} is longer than the field's {fitted}")
    if not _is_ready(corpus):
        context = context or fitted
    return tokenise(corpus, bound.source, context, max_tokens, seed, lambda: bound.tokenizer)


def start_token_of(corpus: Any) -> int | None:
    """The id that ready-made windows begin with. Text has none yet."""
    if isinstance(corpus, TokenisedCorpus):
        return corpus.start_token
    return int(as_windows(corpus)[0, 0]) if is_token_array(corpus) else None


def _is_ready(corpus: Any) -> bool:
    return is_token_array(corpus) or is_token_batch(corpus) or isinstance(corpus, TokenisedCorpus)


def _from_ids(
    ids: Any, source: ModelSource, context: int | None, max_tokens: int | None
) -> TokenisedCorpus:
    start = source.start_token
    if is_token_batch(ids):
        if context is not None:
            return tokenise(Corpus(ids), source, context, max_tokens, 0)
        windows = as_windows(padded(id_rows(ids, source)))
    else:
        windows = token_array(ids, source)
    source.require_context(windows.shape[1])
    if context not in (None, windows.shape[1]):
        raise AttnfieldError(f"context is {context}, but the ids have rows of {windows.shape[1]}")
    lengths = _text_lengths(windows, start)
    kept = (lengths > 0) & (lengths.cumsum() <= (np.inf if max_tokens is None else max_tokens))
    if not lengths.any():
        raise AttnfieldError("the token ids hold no text")
    if not kept.any():
        raise AttnfieldError(f"max_tokens is {max_tokens}, less than one row of these ids")
    windows = windows if kept.all() else windows[kept]
    independent = not source.is_pretrained
    return TokenisedCorpus(
        "token ids", windows, windows.shape[1], start, independent_rows=independent
    )


def _with_padding_checked(text: TokenisedCorpus, source: ModelSource) -> TokenisedCorpus:
    """A synthetic model takes no padding: without a causal mask, its tokens would see it."""
    if not source.is_pretrained and text.tokens < text.window_count * text.tokens_per_window:
        raise AttnfieldError("a synthetic model needs rows of ids that fill its windows")
    return text


def _text_lengths(windows: np.ndarray, start_token: int | None) -> np.ndarray:
    return (windows != PADDING).sum(1) - (start_token is not None)


def _batch_order(windows: np.ndarray) -> np.ndarray | slice:
    is_padded = (windows[:, -1] == PADDING).any()
    return by_length(_text_lengths(windows, None)) if is_padded else slice(None)
