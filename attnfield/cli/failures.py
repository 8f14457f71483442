"""A failure as one line, whose advice names only options that the command has."""

from collections.abc import Sequence

import typer

from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.limits import NoRoom

_LESS_MEMORY = (
    "use --dtype bfloat16",
    "fit fewer --layers",
    "lower --classes",
    "lower --context",
    "lower --count",
)


def one_line(error: Exception, app: typer.Typer, arguments: Sequence[str]) -> str | None:
    """None for a fault of the program, which deserves its traceback."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        error = NoRoom("out of memory", *_LESS_MEMORY)
    if isinstance(error, NoRoom):
        command = typer.main.get_group(app).commands[arguments[0]]
        error = error.given([*parameter.opts for parameter in command.params])
    if not isinstance(error, AttnfieldError | OSError):
        return None
    return f"error: {' '.join(str(error).splitlines())}"
