"""A failure to load as one line."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError
from transformers.utils import logging

from attnfield.theory.core.errors import AttnfieldError, one_line

_loading = threading.RLock()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def _quiet_and_alone() -> Iterator[None]:
    """transformers patches its own classes while it loads, and two loads at once leave them so."""
    with _loading:
        verbosity = logging.get_verbosity()
        logging.set_verbosity(max(verbosity, logging.ERROR))
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)


@contextmanager
def explained(what: str, name: str, revision: str | None) -> Iterator[None]:
    """Any failure to load `what` inside is one line, without transformers' report beside it."""
    try:
        with _quiet_and_alone():
            yield
    except AttnfieldError:
        raise
    except Exception as error:
        cause = one_line(error)
        if any(isinstance(each, GatedRepoError) for each in _chain(error)):
            cause = (
                f"it is gated: ask for access at https://huggingface.co/{name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        elif "trust_remote_code" in str(error):
            cause = "it needs its own custom code, which is never run: pass the loaded model"
        where = f"{name!r}" + (f" at revision {revision!r}" if revision else "")
        raise AttnfieldError(f"cannot load the {what} of {where}: {cause}") from error
