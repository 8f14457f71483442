"""Timing on a noisy machine: rivals take turns, so that both see the same load."""

import time
from collections.abc import Callable


def alternate(runs: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Seconds taken by each run, `repeats` times over, in turn."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            time.sleep(0.2)  # The last run's BLAS threads spin for a while after it ends.
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return seconds
