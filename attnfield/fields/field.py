"""A fitted field as users hold it: labelled by token, tied to its model, and savable."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from transformers import BatchEncoding

from attnfield.corpus.overlap import Sketch
from attnfield.fields.compaction import compacted
from attnfield.fields.file import read_field, write_field
from attnfield.fields.kernel_table import kernel_entries, kernel_matrix
from attnfield.fields.location import local_file
from attnfield.fields.reading import HeadTable, Spectrum, head_table, kernel_spectrum
from attnfield.models.source import ModelSource, open_model
from attnfield.models.tokenizer import START_LABEL, Tokenizer
from attnfield.runtime.atomic import require_writable
from attnfield.runtime.entry import entry_point
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.field.mean_field import MeanField
lazy from attnfield.figures.kernel import plot_kernel

Token = str | int
type Tokens = Token | Sequence[Token] | None

_opening = threading.Lock()
"""So that threads which share a field load its model once."""


@entry_point
@dataclass(repr=False)
class Field:
    """A model's mean field on a corpus, as `fit` and `load` give it.

    Examples:
        >>> kernel = field.kernel(layer=2, head=1, tokens=[" the", " of"])
        >>> list(kernel.columns), bool(kernel.sum(axis=1).max() < 1)
        ([' the', ' of'], True)
    """

    mean_field: MeanField
    """The tensors, named as in the file."""
    text_sketch: Sketch
    meta: dict[str, Any]
    """Its model, corpus and settings. `meta["tokens"]` counts the text tokens in the sums."""
    source: ModelSource | None = None
    """The model that the field was fitted or last loaded with."""
    files: tuple[Path, ...] = ()
    """The file that it was loaded from, which no study may write over."""

    def __repr__(self) -> str:
        meta = self.meta
        return f"<Field of {meta['model']} on {meta['tokens']:,} tokens of {meta['corpus']}>"

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the field atomically, in the current format.

        Args:
            path: The file to write. A model's folder is recorded relative to it.
            overwrite: Whether to replace a file that is there.
        """
        require_writable(Path(path), overwrite)
        write_field(Path(path), self.mean_field, self.text_sketch, self.meta)

    def compact(self) -> Field:
        """A lossy copy that saves in about a twentieth of the bytes. Every study takes it.

        It needs no model. Its tables are decoded into memory as they are used.
        """
        meta = {**self.meta, "compact": True}
        return replace(self, mean_field=compacted(self.mean_field), meta=meta)

    def own_source(self) -> ModelSource:
        """The field's model, loaded again if it has a Hub name or a folder."""
        if self.source is None:
            with _opening:
                self.source = self.source or self._open_source()
        return self.source

    def _open_source(self) -> ModelSource:
        if self.meta["source"] is None:
            raise AttnfieldError("the field's model has no Hub name or folder: pass model=")
        if (folder := Path(self.meta["source"])).is_absolute() and not folder.is_dir():
            raise AttnfieldError(
                f"the field's model folder {folder} does not exist: move the field and the "
                "folder together, or name the model with --model (model=)"
            )
        start = self.mean_field.architecture.start_token
        revision = self.meta["commit"] or self.meta["revision"]
        return open_model(
            self.meta["source"], revision=revision, dtype=self.meta["dtype"], start_token=start
        )

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, as attnfield wraps it. Its `source` is transformers' own."""
        return self.own_source().tokenizer

    def labels(self, ids: Sequence[int]) -> list[str]:
        """The text of each token, or its number where the model has no tokenizer.

        Args:
            ids: the tokens.
        """
        start = self.mean_field.architecture.vocabulary
        label = self.tokenizer.label if self.meta["tokenizer_fingerprint"] else str
        return [START_LABEL if token == start else label(token) for token in map(int, ids)]

    def tokenize(self, texts: str | Sequence[str]) -> BatchEncoding:
        """`input_ids` and `attention_mask` for the model: one start token, padded on the right.

        Args:
            texts: one or several. For conversations, use `Prompts.tokenize`.
        """
        start = self.mean_field.architecture.start_token or 0
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts:
            raise AttnfieldError("there are no texts to tokenize")
        if not all(isinstance(text, str) for text in texts):
            raise AttnfieldError("for conversations or rows, use af.Prompts(...).tokenize(field)")
        prompts = self.tokenizer.prompts(texts, start)
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        rows = [torch.from_numpy(prompt) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=start)
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        return BatchEncoding({"input_ids": ids, "attention_mask": mask.long()})

    def kernel(
        self, layer: int, head: int, tokens: Tokens = None, *, top: int = 100
    ) -> pd.DataFrame:
        """K[query, key] among some types. A row sums to 1 over all the types that the fit saw.

        `kernel_entries` says which entries come from a class, and `attrs` holds that for the plot.

        Args:
            layer: The head's layer, from 0.
            head: Its number in that layer.
            tokens: Each is an id, or its exact text: "Paris" and " Paris" differ.
            top: Without `tokens`, take the start and this many of the most frequent types.
        """
        rows, labels = self._selection(tokens, top)
        return kernel_matrix(self.mean_field, layer, head, rows, labels)

    def kernel_entries(
        self, layer: int, head: int, tokens: Tokens = None, *, top: int = 100
    ) -> pd.DataFrame:
        """The entries of `kernel`, one to a row, with what each rests on.

        Beside `query`, `key` and `mass`, `pooled` says that the entry comes from a class of several
        types. `query_tokens` and `key_tokens` count the fitted tokens of each type or class used.

        Args:
            layer: The head's layer, from 0.
            head: Its number in that layer.
            tokens: Each is an id, or its exact text.
            top: Without `tokens`, take the start and this many of the most frequent types.
        """
        rows, labels = self._selection(tokens, top)
        return kernel_entries(self.mean_field, layer, head, rows, labels)

    def heads(self, pairs: int = 3) -> HeadTable:
        """A row for each head: where its mass goes, its reach, how much of it the mean field
        explains, and its strongest well-supported pairs of types. No model is run.

        Args:
            pairs: the most to list for a head. With 0, no tokenizer is needed.
        """
        return head_table(self, pairs)

    def spectrum(self, layer: int, head: int) -> Spectrum:
        """The eigenvalues and singular values of a head's K between classes of text.

        Args:
            layer: a fitted one.
            head: of that layer.
        """
        return kernel_spectrum(self, layer, head)

    def lag_profile(self, layer: int, head: int) -> pd.DataFrame:
        """The head's mean attention to a key `lag` positions back.

        The start token is left out. The mean attention to it is `attrs["start"]`.

        Args:
            layer: The head's layer, from 0.
            head: Its number in that layer.
        """
        field = self.mean_field
        field.require_head(layer, head)
        lags = np.arange(field.context - 1, -field.context, -1)
        profile = pd.DataFrame(
            {"lag": lags, "attention": field.layers[layer].by_offset[head].cpu()}
        )
        longest = field.context - 1 - field.types.has_start
        shortest = 0 if field.architecture.causal else -longest
        profile = profile[profile.lag.between(shortest, longest)]
        if field.types.has_start:
            start = field.layers[layer].corpus.start[1 : field.types.seen, head].cpu()
            profile.attrs["start"] = float(np.average(start, weights=field.types.counts[1:].cpu()))
        return profile.sort_values("lag", ignore_index=True)

    def to_frame(self) -> pd.DataFrame:
        """The types that the fit saw, most frequent first."""
        types = self.mean_field.types
        ids, classes = types.ids.tolist(), types.classes[types.ids].tolist()
        return pd.DataFrame(
            {"token": self.labels(ids), "id": ids, "count": types.counts.tolist(), "class": classes}
        )

    def plot(
        self,
        ax: Axes | None = None,
        *,
        layer: int | None = None,
        head: int = 0,
        tokens: Tokens = None,
    ) -> Axes:
        """One head's kernel, with a dot on each entry that comes from a class.

        Args:
            ax: Where to draw. By default, a new figure.
            layer: The head's layer. By default, the first that was fitted.
            head: Its number in that layer.
            tokens: The types to show, as for `kernel`. By default, the 24 most frequent.
        """
        layer = min(self.mean_field.layers) if layer is None else layer
        return plot_kernel(self.kernel(layer, head, tokens, top=24), ax)

    def _selection(self, tokens: Tokens, top: int) -> tuple[Tensor, list[str]]:
        """Rows of the type table, and their labels."""
        types = self.mean_field.types
        if tokens is None:
            top = limits.counted("top", top, limits.TOKENS, least=0)
            rows = torch.arange(min(types.seen, top + types.has_start))
        else:
            tokens = [tokens] if isinstance(tokens, Token) else tokens
            rows = torch.tensor([self._row(token) for token in tokens], dtype=torch.int64)
        rows = rows.to(types.ids.device)
        return rows, self.labels(types.ids[rows].tolist())

    def _row(self, token: Token) -> int:
        types = self.mean_field.types
        if token == START_LABEL and types.has_start:
            return 0
        given = self.tokenizer.token(token) if isinstance(token, str) else token
        (index,) = limits.indices("tokens", [given])
        if not 0 <= index < len(types.classes) - 1 or types.row_of_id[index] >= types.seen:
            raise AttnfieldError(f"the token {token!r} does not occur in the fitted text")
        return int(types.row_of_id[index])


@entry_point
def load(path: str | os.PathLike[str], *, model: Any = None, tokenizer: Any = None) -> Field:
    """Open a saved field. Each tensor is read, and checked for damage, when it is first used.

    Args:
        path: The field's file, or `hf://OWNER/REPO/FILE` for one on the Hub.
        model: The model, where the field names no Hub model or folder, or the folder has moved.
        tokenizer: The tokenizer of that `model`, if it does not name its own.

    Examples:
        >>> field.save("pythia.field")
        >>> af.load("pythia.field").meta["model"]
        'EleutherAI/pythia-14m'
    """
    file = local_file(path).absolute()
    field = Field(*read_field(file), files=(file,))
    if model is not None:
        start = field.mean_field.architecture.start_token
        dtype = field.meta["dtype"] if isinstance(model, str | os.PathLike) else None
        field.source = open_model(model, tokenizer, dtype=dtype, start_token=start)
    return field
