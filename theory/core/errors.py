"""The one exception for input that cannot be used."""

import textwrap

_LONGEST_CAUSE = 400


class AttnfieldError(ValueError):
    """Bad input. The message is one line that names the cause; the command line prints it."""


def one_line(error: BaseException) -> str:
    """Another library's error, to be quoted as a cause."""
    return textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" ...") or type(error).__name__
