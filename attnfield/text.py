"""A corpus as a model reads it: text to be tokenised, or windows of ids that are ready."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attnfield.corpus import Corpus, Spool, spool
from attnfield.subject import Subject
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.windows import Windows

DEFAULT_CONTEXT = 256


@dataclass(frozen=True)
class Text:
    """Token ids that can be split by document, or by row if they came as windows."""

    name: str
    ids: Spool | np.ndarray
    context: int
    start_token: int | None

    @property
    def tokens_per_window(self) -> int:
        return self.context - (self.start_token is not None)

    @property
    def window_count(self) -> int:
        if isinstance(self.ids, np.ndarray):
            return len(self.ids)
        return self.ids.tokens // self.tokens_per_window

    def windows(self) -> Windows:
        if isinstance(self.ids, np.ndarray):
            return self.ids
        return self.ids.windows(self.context, self.start_token or 0)

    def require_windows(self, least: int, purpose: str) -> None:
        if self.window_count < least:
            tokens = self.ids.size if isinstance(self.ids, np.ndarray) else self.ids.tokens
            raise AttnfieldError(
                f"the corpus is too short: it gave {tokens:,} tokens, and {purpose} needs {least} "
                f"windows of {self.tokens_per_window:,}; give more text or lower --context"
            )

    def split(self, windows: int, seed: int) -> tuple["Text", "Text"]:
        """(the rest, `windows` windows of other documents)"""
        parts: tuple[Spool | np.ndarray, ...]
        if isinstance(self.ids, np.ndarray):
            parts = self.ids[: len(self.ids) - windows], self.ids[len(self.ids) - windows :]
        else:
            size, needed = self.tokens_per_window, min(2, self.window_count - windows)
            parts = self.ids.split(windows * size, seed=seed, least_rest=needed * size)
        rest, taken = (Text(self.name, part, self.context, self.start_token) for part in parts)
        return rest, taken

    def halves(self, least_windows: int, purpose: str, seed: int) -> tuple["Text", "Text"]:
        """Two texts of about equal length, from different documents."""
        self.require_windows(least_windows, purpose)
        return self.split(self.window_count // 2, seed)


def is_token_array(corpus: Any) -> bool:
    if isinstance(corpus, np.ndarray):
        return corpus.dtype.kind in "iuf"
    return isinstance(corpus, torch.Tensor)


def checked(corpus: Any) -> Any:
    """The corpus with its paths checked, so that a missing file is named before a model loads."""
    return corpus if is_token_array(corpus) or isinstance(corpus, Text) else Corpus.of(corpus)


def read_text(
    corpus: Any, subject: Subject, context: int | None, max_tokens: int | None, seed: int
) -> Text:
    """Tokenise `corpus`. An array [windows, T] of ids is taken as it is, start tokens included."""
    if isinstance(corpus, Text):
        return corpus
    if is_token_array(corpus):
        windows = token_array(corpus, subject)
        subject.require_context(windows.shape[1])
        if context not in (None, windows.shape[1]):
            raise AttnfieldError(
                f"context is {context}, but the ids have rows of {windows.shape[1]}"
            )
        text = Text("token ids", windows, windows.shape[1], subject.start_token)
        kept = len(windows) if max_tokens is None else max(0, max_tokens) // text.tokens_per_window
        if kept == 0:
            raise AttnfieldError(f"max_tokens is {max_tokens}, less than one row of these ids")
        return Text(text.name, windows[:kept], text.context, text.start_token)
    context = (
        min(DEFAULT_CONTEXT, subject.max_context or DEFAULT_CONTEXT) if context is None else context
    )
    subject.require_context(context)
    corpus, tokenizer = Corpus.of(corpus), subject.tokenizer
    if subject.start_token is None:
        subject.start_token = tokenizer.start_token()
    ids = spool(corpus, tokenizer.encode, context=context, max_tokens=max_tokens, seed=seed)
    return Text(corpus.name, ids, context, subject.start_token)


def token_array(ids: Any, subject: Subject) -> np.ndarray:
    """Check an array of windows. The first that a pretrained model gets names its start token."""
    windows = np.atleast_2d(ids.cpu().numpy() if isinstance(ids, torch.Tensor) else ids)
    if windows.ndim != 2 or windows.dtype.kind not in "iu" or windows.size == 0:
        raise AttnfieldError(
            f"token ids must be integers of shape [windows, positions], not {windows.dtype} "
            f"of shape {list(windows.shape)}"
        )
    if windows.min() < 0 or windows.max() >= subject.vocabulary:
        raise AttnfieldError(f"token ids must lie between 0 and {subject.vocabulary - 1}")
    if subject.start_token is None and subject.is_pretrained:
        subject.start_token = int(windows[0, 0])
    if subject.start_token is not None and (windows[:, 0] != subject.start_token).any():
        raise AttnfieldError(
            f"every window must begin with the start token, id {subject.start_token}"
        )
    if subject.is_pretrained and _looks_padded(windows == subject.start_token):
        raise AttnfieldError(
            "these ids are padded, and the pads would count as text: give the texts, or to "
            "deviation the ids with their attention_mask"
        )
    return windows.astype(np.int64, copy=False)


def _looks_padded(is_start: np.ndarray) -> bool:
    """Whether the start id fills the ends of rows, and never occurs between other tokens."""
    leading, trailing = is_start.cumprod(1, dtype=bool), is_start[:, ::-1].cumprod(1, dtype=bool)
    at_ends = leading | trailing[:, ::-1]
    return bool(at_ends[:, 1:].sum(1).max(initial=0) > 1 and (at_ends == is_start).all())
