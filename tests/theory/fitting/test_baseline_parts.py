"""The smoothing of a baseline, the sample that steadies it, and its allowance for the cut."""

from dataclasses import replace

import numpy as np
import torch

from attnfield.simulator import synthetic as sim
from attnfield.theory.core.bands import band_places
from attnfield.theory.core.documents import DocumentWindows
from attnfield.theory.fitting.band_smoothing import smoothed
from attnfield.theory.fitting.baseline import measure_baselines
from attnfield.theory.fitting.estimator import estimate
from attnfield.theory.fitting.output_spread import OutputSums
from attnfield.theory.fitting.settings import Settings

CURVE = (1.5 * band_places(256)).exp()[None]
MODEL = sim.SyntheticModel(8, sim.Head(sim.InductionMatch(strength=4)), width=8)


def test_smoothing_lowers_the_error_of_noisy_bands_and_says_by_how_much():
    count, shape = 2000, 16
    noise = np.random.default_rng(0).gamma(shape, 1 / shape, (count, CURVE.shape[1]))
    noisy = CURVE * torch.from_numpy(noise)
    found, slopes = smoothed(noisy, torch.full_like(noisy, 1 / shape), 256)
    errors = (found / CURVE - 1)[:, 1:]
    assert errors.var() < 0.5 / shape
    assert abs(errors.mean()) < 0.25 / shape  # Averaging logarithms would lose 0.5 / shape.
    predicted = slopes[:, 1:].square().sum(2).mean() / shape
    torch.testing.assert_close(errors.var(), predicted, rtol=0.1, atol=0)
    torch.testing.assert_close(found[:, 0], noisy[:, 0])


def test_smoothing_keeps_precise_bands_zeros_and_the_end_of_a_fixed_preamble():
    rough = CURVE * (1 + torch.arange(16) % 2)
    torch.testing.assert_close(smoothed(rough, 0 * rough, 256)[0], rough, rtol=1e-6, atol=0)
    assert not smoothed(0 * rough, 0 * rough, 256)[0].any()
    fixed = torch.arange(16)[None] < 9
    step = torch.where(fixed, 1e-4, 1.0).double()
    found = smoothed(step, torch.where(fixed, 0, 0.04).double(), 256)[0]
    torch.testing.assert_close(found, step, rtol=0.2, atol=0)  # One standard error.


def test_sampled_positions_cover_a_wide_band_evenly():
    """Outputs that depend on the position alone, as under a template, must give the exact sums."""
    windows, length = 2 * 18, 64  # The last band has 18 positions.
    sums = OutputSums(MODEL, [0], length, 1)
    outputs = torch.rand(1, 1, length, MODEL.architecture.head_dim, dtype=MODEL.precision)
    for first, count in ((0, 5), (5, windows - 5)):
        sums.begin(first, torch.zeros(count, dtype=torch.int64), torch.ones(count, length) > 0)
        sums.add(0, outputs.expand(-1, count, -1, -1))
    assert sums.counts[0, -1] == windows * 18
    torch.testing.assert_close(sums.spread(0).centre[0, -1], outputs[0, 0, -18:].double().mean(0))


def test_only_windows_cut_from_running_text_allow_for_the_cut():
    language, count = sim.Zipf(8), 400
    field = estimate(MODEL, language.sample(200, 32), None, Settings(rounds=1))
    rows = DocumentWindows.of(language.sample(count, 32, seed=1))
    whole, cut = (
        measure_baselines(MODEL, field, text)[0].noise.held_out_errors[0]
        for text in (rows, replace(rows, joined=True))
    )
    assert not whole[-1].any()
    # More text shrinks the jackknife's error, and not this one: 0.15·√400 = 3 times as large.
    assert (cut[-1] == cut[-1, 0]).all() and cut[-1, 0] > 2 * cut[:-1, 4:].mean(1).norm()


def test_one_burst_does_not_inflate_the_allowance():
    """The head is active in one window of 400, so windows scatter by √400 times their mean."""
    head = sim.Head(sim.InductionMatch(strength=30, triggers=[0]), sim.StartSink(strength=15))
    model, text = sim.SyntheticModel(8, head, width=8), sim.Zipf(8).sample(600, 32)
    text[text == 0] = 1
    text[0, 1::2] = 0
    field = estimate(model, text[400:], None, Settings(rounds=1))
    rows = DocumentWindows(text[:400], np.arange(400), joined=True)
    errors = measure_baselines(model, field, rows)[0].noise.held_out_errors[0]
    assert errors[:-1, -1].norm() > 0.5 and errors[-1].max() <= 0.15
