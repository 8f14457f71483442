"""The CPU's hand-vectorised loops against torch, on shapes that fill no whole block."""

import math

import pytest
import tiny
import torch
from torch.nn.functional import gelu, one_hot
from torch.testing import assert_close

from attnfield.simulator.pretrained import fast_layers
from attnfield.simulator.pretrained.attention import SoftmaxAttention
from attnfield.simulator.pretrained.decoder import Decoder
from attnfield.simulator.pretrained.fast_gelu import gelu_tanh
from attnfield.theory import backend, memory
from attnfield.theory.attention_sums import AttentionSums
from attnfield.theory.blocks import run_blocks
from attnfield.theory.tiles import Tile, head_matrix, spans, visible
from attnfield.theory.type_table import Labels

CPU = torch.device("cpu")
EPSILON = torch.finfo(torch.float32).eps


def sums_of_random_tiles(heads, length, has_start, causal, dtype):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(11, (3, length), generator=generator)
    weights = torch.rand(heads, 3, length, length, generator=generator, dtype=dtype)
    tiles = (
        Tile(s, weights[*s[:3], : s.keys].mul(visible(s.lags(CPU), causal, None)).contiguous())
        for s in spans(heads, 3, length, causal, CPU)
    )
    sums = AttentionSums.zeros(heads, 11, 5, length, CPU)
    sums.add(tiles, Labels(rows, rows % 5, has_start, causal))
    return sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("has_start, causal", [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("heads, length", [(1, 20), (4, 2), (6, 9), (9, 75), (25, 67)])
def test_the_scatter_equals_torchs(heads, length, has_start, causal, dtype):
    found = sums_of_random_tiles(heads, length, has_start, causal, dtype)
    with backend.torch_only():
        expected = sums_of_random_tiles(heads, length, has_start, causal, dtype)
    # At most 64 positive terms are added in the tile's precision, and 3·T² in float64.
    rounding = 64 * torch.finfo(dtype).eps + 3 * length**2 * torch.finfo(torch.float64).eps
    assert_close(found, expected, rtol=rounding, atol=0)


def test_grouped_class_tables_read_back_by_head(monkeypatch):
    monkeypatch.setattr(memory, "_CACHE_BYTES", 500)  # Two or three of the five rows at a time.
    generator = torch.Generator().manual_seed(0)
    classes = torch.randint(5, (1, 30), generator=generator)
    weights = torch.rand(9, 1, 30, 30, generator=generator, dtype=torch.float64).tril()
    sums, (span,) = AttentionSums.zeros(9, 5, 5, 30, CPU), spans(9, 1, 30, True, CPU)
    sums.add([Tile(span, weights)], Labels(classes, classes, has_start=False, causal=True))
    members = one_hot(classes[0], 5).double()
    expected = members.T @ weights[:, 0].tril(-1) @ members
    assert_close(sums.pair_by_head(torch.float64), expected)
    assert_close(sums.of_head(7).pair_by_head(torch.float64)[0], expected[7])


def test_the_class_table_does_not_depend_on_the_threads(monkeypatch):
    found = []
    for count in (1, 2, 5, 13):
        monkeypatch.setattr(backend, "threads", lambda count=count: count)
        found.append(sums_of_random_tiles(9, 75, True, True, torch.float32).pair)
    assert all(torch.equal(found[0], other) for other in found[1:])


@pytest.mark.parametrize("sliding_window", [None, 1, 5, 70])
@pytest.mark.parametrize("length, size", [(1, 8), (76, 20), (131, 64)])
def test_attention_equals_a_masked_softmax(length, size, sliding_window):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, length, size, generator=generator, dtype=torch.float64)
    hidden = ~visible(torch.arange(length)[:, None] - torch.arange(length), True, sliding_window)
    expected = (3 * q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1)
    attention = SoftmaxAttention(q, k, v, 3.0, None, sliding_window)
    assert_close(head_matrix(attention.tiles(), 1, 2, length), expected[1])
    assert_close(attention.output(), expected @ v)


def test_a_logit_that_is_not_a_number_is_not_passed_over():
    q, k, v = torch.ones(3, 1, 1, 40, 8)
    k[0, 0, 17] = math.nan
    finite = SoftmaxAttention(q, k, v, 1.0, None, None).output().isfinite().all(-1)
    assert finite.flatten().tolist() == [position < 17 for position in range(40)]


def test_gelu_is_right_to_rounding_out_to_overflow():
    inputs = torch.cat([torch.linspace(-30, 30, 10_001), torch.tensor([-1e30, 1e30, math.nan])])
    expected = gelu(inputs.double(), approximate="tanh").float()
    assert_close(gelu_tanh(inputs), expected, rtol=4 * EPSILON, atol=EPSILON, equal_nan=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("row_limit", [0, 256, math.inf])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_every_route_of_the_linear_layers_gives_the_models_logits(family, row_limit, monkeypatch):
    monkeypatch.setattr(fast_layers, "_onednn_row_limit", lambda dtype: row_limit)
    model = tiny.model(family)
    decoder = Decoder(model, tiny.START)
    for count in (2, 210, 2):  # Enough rows to pack the weights.
        tokens = torch.as_tensor(tiny.windows(count))
        residual = run_blocks(decoder, tokens)
        expected = model(tokens).logits.flatten(0, 1)
        # Half of float32's digits: a wrong activation or weight changes the first.
        assert_close(decoder.logits(residual.flatten(0, 1)), expected, rtol=0, atol=EPSILON**0.5)
