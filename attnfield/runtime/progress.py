"""Showing the progress of long loops, and the library's notes, on stderr."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from attnfield.theory.core.progress import listener
from attnfield.theory.core.variables import setting

_LOG = logging.getLogger("attnfield")
_SECONDS_BETWEEN_LINES = 10


class _Notes(logging.Handler):
    def __init__(self, console: Console):
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self.console.print(
            prefix + record.getMessage(), markup=False, highlight=False, soft_wrap=True
        )


@contextmanager
def show_progress() -> Iterator[None]:
    """Bars in a terminal or a notebook; elsewhere, a line every few seconds.

    Examples:
        >>> with af.show_progress():  # on stderr
        ...     result = af.deviation(field, probe="induction", count=4)
        >>> result.meta["prompts"]
        4
    """
    console = Console(stderr=True)
    due = 0.0
    bars = Progress(console=console, transient=True, redirect_stdout=False)

    def with_bars(items: Sequence[Any], label: str) -> Iterator[Any]:
        task = bars.add_task(label, total=len(items))
        try:
            for item in items:
                yield item
                bars.advance(task)
        finally:
            bars.remove_task(task)

    def with_lines(items: Sequence[Any], label: str) -> Iterator[Any]:
        nonlocal due
        for done, item in enumerate(items):
            if time.monotonic() >= due:
                console.print(f"{label}: {done}/{len(items)}", highlight=False)
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
            yield item

    interactive = console.is_terminal or console.is_jupyter
    with ExitStack() as undo:
        if interactive:
            undo.enter_context(bars)
        undo.enter_context(setting(listener, with_bars if interactive else with_lines))
        undo.callback(_LOG.setLevel, _LOG.level)
        _LOG.setLevel(logging.INFO)
        _LOG.addHandler(notes := _Notes(console))
        undo.callback(_LOG.removeHandler, notes)
        yield


@contextmanager
def quiet_stages() -> Iterator[None]:
    """Hide the stages of work that is itself one step of a longer loop. Warnings still show."""
    level = _LOG.level
    _LOG.setLevel(max(level, logging.WARNING))
    try:
        with setting(listener, None):
            yield
    finally:
        _LOG.setLevel(level)
