"""Which document each window comes from. Windows of one document are no independent samples."""

from dataclasses import dataclass

import numpy as np

from attnfield.theory.core.windows import Windows

FEW_DOCUMENTS = 4


@dataclass(frozen=True)
class DocumentWindows:
    """Windows that know their documents. Any other windows count as a document each."""

    windows: Windows
    documents: np.ndarray
    """[windows], any labels."""
    joined: bool = False
    """Whether they were cut from running text, so that one might as well begin anywhere."""

    @classmethod
    def of(cls, windows: Windows) -> DocumentWindows:
        return windows if isinstance(windows, cls) else cls(windows, np.arange(len(windows)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.windows.shape

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        return self.windows[rows]

    def only(self, rows: np.ndarray) -> DocumentWindows:
        """The windows whose numbers are `rows`, left where they are."""
        return DocumentWindows(
            _ChosenWindows(self.windows, rows), self.documents[rows], self.joined
        )


@dataclass(frozen=True)
class _ChosenWindows:
    source: Windows
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.source.shape[1]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        chosen = self.rows[rows]
        runs = np.split(chosen, np.flatnonzero(np.diff(chosen) != 1) + 1) if len(chosen) else []
        return np.concatenate([self.source[:0], *(self.source[r[0] : r[-1] + 1] for r in runs)])


def document_groups(documents: np.ndarray, most: int) -> np.ndarray:
    """Number each window by a group, from 0, such that groups can be taken as independent samples.

    A group is one document, or a run of neighbouring ones if there are more than `most`. A few
    documents are no sample of documents, so each is then cut into stretches.

    Args:
        documents: [windows], a label for each window's document.
        most: the largest number of groups.
    """
    _, document, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    begins = (np.cumsum(sizes) - sizes)[document]
    few = len(sizes) < FEW_DOCUMENTS
    stretch = -(-len(documents) // (2 * FEW_DOCUMENTS if few else 2))
    place = np.argsort(np.argsort(document, kind="stable")) - begins
    begins += place // stretch * stretch
    if len(np.unique(begins)) > most:
        begins = begins * most // len(documents)
    return np.unique(begins, return_inverse=True)[1]
