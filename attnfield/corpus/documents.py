"""What a corpus is made of: texts, conversations, and token ids that are ready."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from attnfield.corpus.conversations import Conversation
from attnfield.theory.core.errors import AttnfieldError

IDS_FIELD, MASK_FIELD = "input_ids", "attention_mask"


@dataclass(frozen=True)
class TokenIds:
    """One document that is tokenised already."""

    ids: np.ndarray
    place: str
    masked: bool
    """Whether a mask came with it, so that it is known to hold no padding."""


type Text = str | Iterable[str]
"""A whole text, or the consecutive pieces of one that may not fit in memory."""
Row = Conversation | TokenIds
"""A document that begins a window of its own."""
type Document = Text | Row


def is_ids(value: Any) -> bool:
    if hasattr(value, "ndim"):
        return value.ndim > 0 and "int" in str(getattr(value, "dtype", ""))
    return isinstance(value, list | tuple) and len(value) > 0 and is_id(value[0])


def is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_batch(value: Any) -> bool:
    """Whether it is rows of ids, or a tokenizer's output for several texts, as a loader gives."""
    ids: Any = value.get(IDS_FIELD) if isinstance(value, Mapping) else value
    if hasattr(ids, "ndim"):
        return ids.ndim == 2 and is_ids(ids)
    return isinstance(ids, list) and len(ids) > 0 and is_ids(ids[0])


def read_ids(value: Any, place: str, mask: Any = None) -> TokenIds:
    """One row of ids, without those that `mask` marks with 0."""
    ids = _vector(value, place, "token ids", "iu")
    if mask is None:
        return TokenIds(ids.astype(np.int64), place, masked=False)
    real = _vector(mask, place, f"the {MASK_FIELD}", "iubf") != 0
    if real.shape != ids.shape:
        raise AttnfieldError(f"{place}: {len(ids)} token ids, but {len(real)} in the {MASK_FIELD}")
    return TokenIds(ids[real].astype(np.int64), place, masked=True)


def batch_records(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A tokenizer's output for one text or for many, as a record for each."""
    columns = {name: batch[name] for name in (IDS_FIELD, MASK_FIELD) if name in batch}
    ids = columns[IDS_FIELD]
    if getattr(ids, "ndim", None) == 1 or (len(ids) and is_id(ids[0])):
        return [columns]
    if len({len(column) for column in columns.values()}) > 1:
        raise AttnfieldError(f"{IDS_FIELD} and {MASK_FIELD} have different numbers of rows")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _vector(value: Any, place: str, what: str, kinds: str) -> np.ndarray:
    try:
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    except TypeError, ValueError:
        array = np.empty((0, 0))
    # A tokenizer's tensor for one text has shape [1, T].
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise AttnfieldError(f"{place}: {what} must be one list of whole numbers")
    return array
