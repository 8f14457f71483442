"""A fit and a deviation on the GPU, beside a forward pass and the peer."""

import time
from collections import Counter
from functools import partial

import torch

import attnfield as af
from attnfield.models.source import open_model
from attnfield.theory.core.progress import listener
from attnfield.theory.core.variables import setting
from benchmarks import floors, peers
from benchmarks.gpu.shapes import random_model, zipf_windows
from benchmarks.timing import device_seconds, wait_for_device

_SAMPLE_WINDOWS, _PEER_BATCH_WINDOWS = 64, 4
_MOST_DEVIATION_OVER_FORWARD = 2


def stage_seconds(work):
    """The result of `work`, and the time of each stage that it reports."""
    seconds = Counter()

    def timed(items, label):
        wait_for_device()
        began = time.perf_counter()
        yield from items
        wait_for_device()
        seconds[label] += time.perf_counter() - began

    began = time.perf_counter()
    with setting(listener, timed):
        result = work()
    wait_for_device()
    return result, {**seconds, "The rest": time.perf_counter() - began - seconds.total()}


def working_bytes(job, device, window):
    """The peak of a fit of one block on one window, beside the weights and the field."""
    model = random_model(
        job.config(num_hidden_layers=1, max_position_embeddings=window), device, job.dtype
    )
    torch.cuda.reset_peak_memory_stats(device)
    field = af.fit(model, zipf_windows(2, window, model.config.vocab_size), classes=64, rounds=1)
    held = torch.cuda.memory_allocated(device)
    del field
    return torch.cuda.max_memory_allocated(device) - held


def report(job, device):
    model = random_model(job.config(), device, job.dtype)
    vocabulary, decoder = model.config.vocab_size, open_model(model, start_token=0).decoder
    windows = zipf_windows(job.tokens // job.window, job.window, vocabulary)
    prompts = zipf_windows(job.deviation_tokens // job.window, job.window, vocabulary, seed=1)
    sample, timed = windows[:_SAMPLE_WINDOWS], partial(device_seconds, repeats=job.repeats)
    scale = len(windows) / len(sample)

    # This first run also compiles whatever the shape needs.
    af.fit(model, sample, rounds=1)
    fits = [
        stage_seconds(lambda: af.fit(model, windows, rounds=1))[1] for _ in range(job.repeats - 1)
    ]
    field, stages = stage_seconds(lambda: af.fit(model, windows, rounds=1))
    stages = sorted([*fits, stages], key=lambda found: sum(found.values()))[job.repeats // 2]
    fit, deviation = sum(stages.values()), timed(lambda: af.deviation(field, prompts))
    forward = scale * timed(lambda: floors.forward(decoder, sample, floors.sdpa))
    on_prompts = timed(lambda: floors.forward(decoder, prompts, floors.sdpa))
    peer = peers.Peer(
        model.config, field.mean_field.types.classes, device, _PEER_BATCH_WINDOWS * job.window
    )
    other = scale * timed(partial(peer.run, peers.eager_attentions(model), sample))

    print(f"\n{job.name}'s shape, {windows.size:,} tokens, windows of {job.window:,}, {job.dtype}")
    print("| Measure | Found | Target |\n|---|---|---|")
    print(
        f"| `fit` over a forward pass | {fit / forward:.2f}× | at most {job.most_over_forward}× |"
    )
    print(
        f"| `fit`'s rate over the peer's | {other / fit:.2f}× | at least {job.least_over_peer}× |"
    )
    most = _MOST_DEVIATION_OVER_FORWARD
    print(f"| `deviation` over a forward pass | {deviation / on_prompts:.2f}× | at most {most}× |")
    for window in (2048, 4096, 8192) if device.type == "cuda" else ():
        found = working_bytes(job, device, window) / 1e6
        print(f"| Working memory at a window of {window:,} | {found:,.0f} MB | linear |")
    times = {"Forward pass": forward, "Peer": other, "Fit": fit, **stages}
    print(", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items()), flush=True)
