"""What every study returns: a table, the facts about how it was made, and a plot."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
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


def interval_columns(name: str, interval: Iterable[Any], index: Any = ()) -> dict[str, float]:
    """An estimate and its bounds, each an array, as the columns name, name_low and name_high."""
    names = name, f"{name}_low", f"{name}_high"
    return {key: float(part[index]) for key, part in zip(names, interval, strict=True)}
