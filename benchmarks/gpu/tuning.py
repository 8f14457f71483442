"""The fastest block sizes for this card, saved where the backend will find them."""

import json
import time
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch

from attnfield.runtime.atomic import write_text
from attnfield.theory.backends import trials
from attnfield.theory.backends.reference import ReferenceBackend
from attnfield.theory.backends.triton import launch
from attnfield.theory.backends.triton.backend import TritonBackend
from attnfield.theory.backends.triton.launch import Blocks
from attnfield.theory.field.context_kernel import Expected
from attnfield.theory.fitting.classes import default_class_count
from attnfield.theory.fitting.settings import Settings
from benchmarks.gpu.shapes import zipf_windows
from benchmarks.timing import device_seconds

CANDIDATES = {
    "attend": [(128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 2), (64, 32, 4, 2), (128, 128, 8, 2)],
    "scatter": [(16, 16, 4, 1), (32, 32, 4, 1), (16, 16, 2, 1), (32, 32, 8, 2), (32, 32, 16, 1)],
    "expected": [(32, 32, 4, 1), (64, 16, 4, 2), (64, 32, 8, 2), (16, 64, 4, 1), (128, 32, 8, 1)],
}
_GAIN = 0.97
"""A candidate must take less than this share of the time, so that noise chooses nothing."""


def workloads(job, backend, device):
    """(a trial, its case, the same work on a whole batch) for each thing that a study does."""
    config = job.config()
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    value_heads = getattr(config, "num_key_value_heads", heads)
    count = min(backend.batch_tokens(config.hidden_size), job.tokens) // job.window
    classes = default_class_count(
        job.tokens, heads * config.num_hidden_layers, Settings.table_budget
    )
    expected = trials.Case(device, heads, value_heads, size, job.dtype, classes=classes)
    real = replace(expected, key_size=size, dtype=job.dtype)
    wide = {"value_size": 2 * size, "value_dtype": torch.float32}
    rows = torch.from_numpy(zipf_windows(count, job.window, config.vocab_size) % classes).to(device)
    for trial, case in (
        (trials.attend_and_accumulate, real),
        (trials.accumulate, replace(expected, pairs=False, by_key=False)),
        (trials.attend, expected),
        (trials.attend, replace(real, **wide)),
        (trials.attend, replace(expected, **wide)),
    ):
        whole = replace(case, windows=count, length=job.window, sliding_window=None)
        pattern, values, labels = whole.draw()
        labels = labels._replace(rows=rows, classes=rows, real=rows >= 0)
        pattern = replace(pattern, labels=labels) if isinstance(pattern, Expected) else pattern
        into = backend.accumulator(heads, classes, classes, job.window, device)
        arguments = {
            trials.attend: (values,),
            trials.accumulate: (labels, into, False),
            trials.attend_and_accumulate: (values, labels, into),
        }[trial]
        yield trial, case, partial(getattr(backend, trial.__name__), pattern, *arguments)


def improve(name, candidate, backend, trial, case, work):
    """Keep `candidate` for the kernel called `name` if it is faster, and right."""
    chosen = launch.chosen_blocks(backend.device)
    before, seconds = chosen[name], device_seconds(work, 5)
    chosen[name] = Blocks(*candidate)
    try:
        faster = device_seconds(work, 5) < _GAIN * seconds
    except Exception as error:  # Too much shared memory for this card, usually.
        print(f"{name}: {candidate} does not run ({type(error).__name__})")
        faster = False
    sides = (trial(case, side) for side in (backend, ReferenceBackend(backend.device)))
    if not faster or trials.disagreement(*sides, backend.dtype):
        chosen[name] = before


def tune(jobs, device, seconds):
    """Every kernel gets its first candidate before any gets its second, for as long as allowed."""
    chosen, deadline, queues = launch.chosen_blocks(device), time.monotonic() + seconds, []
    saved = dict(chosen)
    chosen.clear()
    for job in jobs:
        backend = TritonBackend(device, job.dtype)
        for trial, case, work in workloads(job, backend, device):
            known = set(chosen)
            work()
            for name in sorted(set(chosen) - known):
                chosen[name] = saved.get(name, chosen[name])
                sizes = CANDIDATES[name.replace(",", "").split()[0]]
                queues.append([(name, size, backend, trial, case, work) for size in sizes])
    for attempt in filter(None, (*turn for turn in zip_longest(*queues))):
        improve(*attempt)
        if time.monotonic() > deadline:
            break
    for name, blocks in chosen.items():
        print(f"{name}: {blocks}")
    write_text(launch.tuning_file(device), json.dumps(chosen))
