"""Long loops report their progress here. Nothing is shown unless a front end listens."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

type Listener = Callable[[Sequence[Any], str], Iterable[Any]]

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def track[Item](items: Sequence[Item], label: str | None) -> Iterable[Item]:
    """`items`, reported as one stage called `label`. Without a label, nothing is reported."""
    report = listener.get()
    return items if report is None or label is None else report(items, label)
