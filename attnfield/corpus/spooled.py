"""A whole corpus on disk: its texts, joined and cut into windows, and then its rows."""

from dataclasses import dataclass

import numpy as np

from attnfield.corpus.rows import Rows
from attnfield.corpus.views import Spool
from attnfield.theory.core.windows import JoinedWindows, Windows


@dataclass(frozen=True)
class SpooledCorpus:
    text: Spool
    rows: Rows

    def __len__(self) -> int:
        return self._text_windows + len(self.rows)

    @property
    def tokens(self) -> int:
        """In the windows."""
        return self._text_windows * self._width + self.rows.tokens

    def windows(self) -> Windows:
        if len(self.rows) and not self._text_windows:
            return self.rows
        text = self.text.windows(self.rows.context, self.rows.start_token or 0)
        return JoinedWindows(text, self.rows) if len(self.rows) else text

    def documents(self) -> np.ndarray:
        text = self.text.documents(self.rows.context)
        return np.append(text, self.rows.documents() + text.max(initial=-1) + 1)

    def split(
        self, windows: int, seed: int, keep_places: bool
    ) -> tuple[SpooledCorpus, SpooledCorpus]:
        """Texts and rows each give their share."""
        of_rows = round(windows * len(self.rows) / len(self))
        of_text, width = windows - of_rows, self._width
        rest, taken = self.text.split(
            of_text * width, seed=seed, least_rest=min(2, self._text_windows - of_text) * width
        )
        if keep_places and rest.tokens:
            rest = rest.cut_like(self.text, self.rows.context)
        rows = self.rows.split(of_rows, seed, min(2, len(self.rows) - of_rows))
        return SpooledCorpus(rest, rows[0]), SpooledCorpus(taken, rows[1])

    @property
    def _width(self) -> int:
        return self.rows.context - 1

    @property
    def _text_windows(self) -> int:
        return self.text.tokens // self._width
