"""What every study returns: a table, the facts about how it was made, and a plot."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd
lazy from matplotlib.axes import Axes


@dataclass(repr=False)
class Result(ABC):
    """What every study returns. `meta` and `rows` are plain values, which `--json` prints."""

    meta: dict[str, Any]
    """How it was made: the model, the text and the settings, and any figure for the whole."""
    rows: list[dict[str, Any]]
    """The table, with a dict for each row."""

    def to_frame(self) -> pd.DataFrame:
        """The rows as a pandas data frame."""
        return pd.DataFrame(self.rows)

    @abstractmethod
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the result, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{self.to_frame()}"

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=40)


def interval_columns(name: str, interval: Iterable[Any], index: Any = ()) -> dict[str, float]:
    """An estimate and its bounds, each an array, as the columns name, name_low and name_high."""
    names = name, f"{name}_low", f"{name}_high"
    return {key: float(part[index]) for key, part in zip(names, interval, strict=True)}
