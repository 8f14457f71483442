"""What every study returns: a table, the facts about how it was made, and a plot."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass(repr=False)
class Result(ABC):
    """`meta` and `rows` hold plain Python values, and are what `--json` prints."""

    meta: dict[str, Any]
    rows: list[dict[str, Any]]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    @abstractmethod
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw on `ax`, or on a new figure, and return the axes."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{self.to_frame()}"

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=40)
