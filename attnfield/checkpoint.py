"""Saving a fit's sums as it goes, so that the same call resumes where it stopped."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from attnfield.atomic import remove_drafts
from attnfield.field_file import save_tensors
from attnfield.theory.corpus_sums import CorpusSums
from attnfield.theory.errors import AttnfieldError

LEAST_SECONDS = 5.0
BYTES_PER_SECOND = 1e7
"""Checkpoints are spaced to write this much on average, about 2% of a disk's rate."""


def bytes_held(out: Path | None, job: str) -> int:
    """The disk that an interrupted run of `job` already takes."""
    found = out.parent.glob(f"*.{job}-*.checkpoint") if out else ()
    return sum(path.stat().st_size for path in found)


class Checkpoint:
    """A file beside the field. Its name holds a hash of the job, so no other job touches it."""

    def __init__(self, out: Path, job: str, sums: CorpusSums):
        self.path = out.with_name(f"{out.name}.{job}.checkpoint")
        self.sums = sums
        self.state = {str(index): tensor for index, tensor in enumerate(sums.state())}

    def restore(self) -> None:
        remove_drafts(self.path)
        if not self.path.exists():
            return
        try:
            saved = load_file(self.path)
            for name, tensor in self.state.items():
                tensor.copy_(saved.pop(name))
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise AttnfieldError(f"{self.path} is damaged: delete it to start again") from error
        logging.getLogger("attnfield").info(
            f"Resuming after {int(self.sums.windows_added):,} windows"
        )

    @contextmanager
    def saving(self) -> Iterator[Callable[[], None]]:
        """Yields the call to make after each batch. Ctrl-C waits for it, unless pressed twice."""
        size = sum(tensor.nbytes for tensor in self.state.values())
        interval = max(LEAST_SECONDS, size / BYTES_PER_SECOND)
        due, stopping = time.monotonic() + interval, False

        def ask_to_stop(*_: object) -> None:
            nonlocal stopping
            if stopping:
                raise KeyboardInterrupt
            stopping = True

        def after_batch() -> None:
            nonlocal due
            if stopping or time.monotonic() >= due:
                save_tensors(self.path, self.state)
                due = time.monotonic() + interval
            if stopping:
                logging.getLogger("attnfield").warning("Stopped. The same command resumes.")
                raise KeyboardInterrupt

        in_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        previous = {number: signal.signal(number, ask_to_stop) for number in signals}
        try:
            yield after_batch
            after_batch()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            self.state.clear()  # The last stage frees the tables one by one.
