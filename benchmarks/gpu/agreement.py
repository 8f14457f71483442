"""Whole studies on the GPU against the reference backend on the CPU."""

import os
from unittest import mock

import numpy as np
import torch

import attnfield as af
from attnfield.theory.backends import OVERRIDE, choose_backend
from benchmarks.gpu.shapes import REHEARSAL, TINY, TINY_GROUPED, random_model, zipf_windows

CHECKED = {
    "gpt2": (TINY, [torch.float32, torch.bfloat16]),
    "mistral": ({**TINY_GROUPED, "sliding_window": 20}, [torch.bfloat16]),
    "gemma2": (TINY_GROUPED, [torch.float32, torch.float16]),
}
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.0125}
"""About 1e4, 25 and 25 units of rounding: two blocks of large weights amplify it."""


def results(model, count, length, device, dtype):
    vocabulary = model.config.vocab_size
    fitted, held_out = (zipf_windows(count, length, vocabulary, seed) for seed in (0, 1))
    # Given classes, since k-means may break a near tie differently on another device.
    classes = np.arange(vocabulary) % 32
    field = af.fit(model, fitted, classes=classes, rounds=2, device=device, dtype=dtype)
    scores = af.rollout(field, held_out, contexts=fitted).to_frame()
    deviation = af.deviation(field, held_out[:2])
    return {
        "kernel": field.kernel(0, 2).to_numpy(),
        "rollout": scores[["cosine", "relative_error"]].to_numpy(),
        "deviation": deviation.to_frame()[["score", "routing"]].to_numpy(),
        "by token": deviation.detail().to_frame().energy.to_numpy(),
        "substitution": af.substitution_losses(field, held_out[:4]).to_frame().loss.to_numpy(),
    }


def results_agree(device, rehearsal):
    checked = {REHEARSAL.family: (REHEARSAL.settings, [REHEARSAL.dtype])} if rehearsal else CHECKED
    sizes, passed = (6, 32) if rehearsal else (40, 300), True
    for family, (settings, dtypes) in checked.items():
        job = REHEARSAL._replace(family=family, settings=settings)
        model = random_model(job.config(initializer_range=0.1))
        with mock.patch.dict(os.environ, {OVERRIDE: "reference"}):
            expected = results(model, *sizes, "cpu", torch.float32)
        for dtype in dtypes:
            for name, found in results(model, *sizes, device, dtype).items():
                error = np.linalg.norm(found - expected[name]) / np.linalg.norm(expected[name])
                passed &= bool(error <= TOLERANCES[dtype])
                label = f"{family:8}{dtype!s:16}{name:13}"
                print(f"{label}differs by {error:.1e}, allowed {TOLERANCES[dtype]:.0e}", flush=True)
    return passed


def kernels_ran(device):
    """Whether Triton did the work: the reference would agree with itself."""
    backends = (choose_backend(device, dtype) for dtype in TOLERANCES)
    verdicts = [*getattr(backend, "verdicts", {}).values() for backend in backends]
    print(f"{sum(verdicts)} of {len(verdicts)} shapes of work passed their check and ran fused")
    return bool(verdicts) and all(verdicts)
