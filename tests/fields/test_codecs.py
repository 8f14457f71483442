"""Each codec keeps what it says that it keeps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from attnfield.fields.codecs import Bytes, Proportions, Rows, Signed
from attnfield.fields.low_rank import Masses, MassReader, Weights


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.lists(st.integers(0, 255), min_size=1))
def test_bytes_are_exact(values):
    codes = torch.tensor([values], dtype=torch.uint8)
    assert torch.equal(Bytes.of(codes).decode(), codes)


@pytest.mark.parametrize("coarseness", [0.1, 0.5, 1.2])
def test_rows_have_the_error_and_size_of_even_levels_and_no_bias(coarseness):
    noise, spread = normal(1000, 500), normal(500, seed=1).exp()
    code = Rows.of(7 + spread * noise, torch.full((1000,), coarseness))
    error = (code.decode() - 7) / spread - noise
    assert error.square().mean() == pytest.approx(coarseness**2 / 12, rel=0.02)
    assert (error * noise).mean().abs() < 4 * error.std() / error.numel() ** 0.5
    entropy = torch.tensor(2 * torch.pi * torch.e * (coarseness**-2 + 1 / 12)).log2() / 2
    assert 8 * len(code.levels.frame) / noise.numel() < 1.1 * entropy


def test_rows_keep_their_shape_and_type_and_an_outlier_harms_no_other():
    tensor = normal(3, 200, 5, 7).double()
    tensor[:, :2, 0, 0], tensor[:, 9] = 1e4, 0
    back = Rows.of(tensor, torch.tensor([0] + [0.1] * 199), axis=1).decode()
    assert back.is_contiguous() and torch.equal(back[:, 0], tensor[:, 0])
    assert (back - tensor)[:, 2:, 1:].square().mean().sqrt() < 0.1
    constant = torch.full((9, 4), 2.5)
    assert torch.equal(Rows.of(constant, torch.ones(9)).decode(), constant)


def test_proportions_keep_both_ends_and_signed_numbers_their_size():
    shares = torch.linspace(0, 1, 1001, dtype=torch.float64)
    back = Proportions.of(shares).decode()
    assert_close(back, shares, rtol=0, atol=torch.pi / 1020)
    assert back[[0, -1]].tolist() == [0, 1]
    signed = torch.cat([-30 * shares, shares])
    half_step = torch.tensor(30 / 0.002).asinh().item() / 254
    assert_close(Signed.of(signed).decode(), signed, rtol=1.1 * half_step, atol=0.002 * half_step)


@pytest.mark.parametrize("classes", [3, 300])
def test_weights_of_low_rank_keep_their_diagonal(classes):
    logs = normal(2, classes, 4) @ normal(2, 4, classes, seed=1) / 2 + 5 * torch.eye(classes)
    counts = 1e4 / torch.arange(1, classes + 1)
    back = Weights.of(logs.exp(), counts).decode()
    assert (back.log() - logs).square().mean().sqrt() < 0.1
    assert (back.log() - logs).diagonal(0, 1, 2).abs().mean() < 0.1
    assert_close(back @ counts, logs.exp() @ counts)


def test_masses_keep_their_strong_pairs_and_their_sums():
    partner = torch.eye(300)[normal(300).argsort()]
    masses = (0.5 * partner + 0.4 * normal(300).softmax(0))[None]
    masses[0, 7] = 0
    back = Masses.of(masses, torch.ones(300)).decode()
    assert_close(back.sum(2), masses.sum(2))
    beyond_largest = slice(128, None)  # Those add up their own rounding too.
    assert_close(
        back.sum(1)[:, beyond_largest], masses.sum(1)[:, beyond_largest], rtol=0.02, atol=0
    )
    assert back.min() >= 0 and (back - masses).abs().sum(2).mean() < 0.05
    assert_close(back[0, :100, :100], masses[0, :100, :100], rtol=0, atol=torch.pi / 1020)
    assert Weights.of(masses, torch.ones(300)).decode().isfinite().all()


def test_parts_of_masses_are_those_that_the_code_defines():
    masses = (3 * normal(2, 200, 200) + 4 * torch.eye(200)).softmax(2)
    code = Masses.of(masses, normal(200, seed=1).exp())
    whole = code.roots.decode() * code.key_gains[:, None]
    whole[:, code.largest[:, None], code.largest] = code.among_largest.decode()
    reader, classes = MassReader(code), torch.tensor([199, 3, 3, *range(50, 70)])
    assert_close(code.decode(), whole)
    assert_close(reader.rows(1, classes), whole[1, classes])
    assert_close(reader.diagonal(), whole.diagonal(0, 1, 2))
