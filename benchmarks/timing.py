"""Timing on a noisy machine: rivals take turns, so that both see the same load."""

import time
from collections.abc import Callable
from statistics import median

import torch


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


def processor_seconds(work: Callable[[], object]) -> float:
    """Which other jobs on the machine disturb least."""
    began = time.process_time()
    work()
    return time.process_time() - began


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def device_seconds(work: Callable[[], object], repeats: int) -> float:
    """The median time until the GPU has finished `work`, after one run that compiles it."""
    seconds = []
    for _ in range(1 + repeats):
        wait_for_device()
        began = time.perf_counter()
        work()
        wait_for_device()
        seconds.append(time.perf_counter() - began)
    return median(seconds[1:])
