"""Limits on what can be asked for, far above real use, so that a slip is refused at once."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

from attnfield.theory.core.errors import AttnfieldError

INDICES = 2**20
"""Entries in a list of positions, layers or heads."""
CONTEXT = 2**20
PROMPTS = 100_000
"""That a probe or a task is asked to make."""
SHOTS = 10_000
CLASSES = 2**20
ROUNDS = 100_000
STEPS = 10_000_000
TOKENS = 10**15
SEED = 2**32 - 1
TABLE_BUDGET = 2**50
NESTING = 100
"""Levels of lists and tables within one another, in JSON and TOML."""

_SHOWN = 8


def counted(name: str, value: Any, most: int, least: int = 1) -> int:
    """`value`, which must be a whole number from `least` to `most`.

    Args:
        name: What the message calls it: the command's option, if there is one, such as `--count`.
        value: As the user gave it.
        most: One of this module's limits.
        least: The smallest value allowed.
    """
    if not isinstance(value, Integral) or not least <= int(value):
        raise AttnfieldError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise AttnfieldError(f"{name} is {int(value):,}, over the limit of {most:,}")
    return int(value)


def indices(name: str, values: Any) -> list[int]:
    """One whole number or several, as a list. A range that is too long is never spelled out.

    Args:
        name: What the message calls them, such as `--positions`.
        values: An integer, or any iterable of integers: a range, an array or a tensor too.
    """
    if hasattr(values, "ndim") and values.ndim == 0:
        values = values.item()
    found = list(islice(values, INDICES + 1)) if isinstance(values, Iterable) else [values]
    if len(found) > INDICES:
        raise AttnfieldError(f"{name} lists more numbers than the limit of {INDICES:,}")
    found = [value.tolist() if hasattr(value, "tolist") else value for value in found]
    if not found or not all(isinstance(value, int) and abs(value) < 2**62 for value in found):
        raise AttnfieldError(f"{name} must list whole numbers, not {abridged(found)}")
    return found


def abridged(values: Sequence[Any]) -> str:
    """A list as an error message shows it, with the middle of a long one left out."""
    if len(values) <= _SHOWN:
        return str(list(values))
    return f"[{', '.join(map(repr, values[: _SHOWN - 2]))}, ..., {values[-1]!r}]"


def require_shallow(place: str, value: Any) -> None:
    """Refuse parsed JSON or TOML that is nested beyond the limit."""
    level = [value]
    for _ in range(NESTING + 1):
        holders = [item for item in level if isinstance(item, dict | list)]
        if not holders:
            return
        level = [
            item
            for holder in holders
            for item in (holder.values() if isinstance(holder, dict) else holder)
        ]
    raise too_deep(place)


def too_deep(place: str) -> AttnfieldError:
    """The error for a parser's `RecursionError`."""
    return AttnfieldError(f"{place}: nested more deeply than the limit of {NESTING} levels")


class NoRoom(AttnfieldError):
    """The machine is too small for the job. Which options help depends on the command."""

    def __init__(self, problem: str, *remedies: str):
        """Each remedy names one option, as in "lower --classes"."""
        super().__init__(problem, *remedies)

    def __str__(self) -> str:
        problem, *remedies = self.args
        return f"{problem}: {', or '.join(remedies)}" if remedies else problem

    def given(self, options: Collection[str]) -> NoRoom:
        """With only the remedies that these options allow."""
        problem, *remedies = self.args
        return NoRoom(problem, *(one for one in remedies if set(one.split()).intersection(options)))
