"""The estimator's parts, on cases that can be worked by hand."""

from dataclasses import replace

import naive
import numpy as np
import pytest
import tiny
import torch
from tiny import estimate
from torch.testing import assert_close

from attnfield.simulator.pretrained.decoder import Decoder
from attnfield.simulator.synthetic.replay import GivenPattern
from attnfield.theory.analysis import metrics, rollout, unseen_values
from attnfield.theory.analysis.error_budget import budget_terms
from attnfield.theory.backends import choose_backend
from attnfield.theory.core import type_table
from attnfield.theory.core.patterns import head_matrix
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.core.type_means import WIDE_ROWS, TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels
from attnfield.theory.core.windows import PADDING
from attnfield.theory.field.context_kernel import Expected
from attnfield.theory.fitting.classes import assign_classes, default_class_count

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def decoder():
    return Decoder(tiny.model("llama").double(), tiny.START)


def test_rollouts_are_open_loop(decoder):
    field, contexts = estimate(decoder, tiny.windows(), rounds=2), tiny.windows(seed=1)
    measured = ("values", "class_outputs", "mean_output", "baseline")
    layers = {
        index: replace(layer, **{name: getattr(layer, name) * torch.nan for name in measured})
        for index, layer in field.layers.items()
    }
    corrupted = replace(field, centroids=field.centroids * torch.nan, layers=layers)
    for kernel in ("centroid", "uniform", "cooccurrence", "permuted"):
        assert torch.equal(
            *(rollout.centroid_rollout(decoder, f, kernel) for f in (field, corrupted))
        )
    assert torch.equal(
        *(rollout.ensemble_rollout(decoder, f, contexts) for f in (field, corrupted))
    )


def test_rollouts_never_use_the_models_own_attention(decoder):
    field, contexts = estimate(decoder, tiny.windows(), rounds=2), tiny.windows(seed=1)
    blind = tiny.model("llama").double()
    for block in blind.model.layers:
        block.self_attn.q_proj.weight.data.fill_(torch.nan)
    both = decoder, Decoder(blind, tiny.START)
    assert torch.equal(*(rollout.centroid_rollout(model, field) for model in both))
    assert torch.equal(*(rollout.ensemble_rollout(model, field, contexts) for model in both))


def test_the_factored_kernel_applies_as_its_matrix_does(decoder):
    field = estimate(decoder, tiny.windows(40, types=30), classes=8, rounds=1)
    values = torch.randn(field.types.seen, 2, 10, dtype=torch.float64)
    dense = torch.einsum(
        "hst,thd->shd", naive.dense_kernel(field, 1), values.repeat_interleave(2, 1)
    )
    assert_close(field.layers[1].corpus.apply(values, field.types, decoder.backend), dense)


def test_controls_equal_their_definitions(decoder):
    windows = tiny.windows()
    field = estimate(decoder, windows, rounds=1)
    members, rows = naive.one_hot(windows, field.types), torch.arange(field.types.seen)
    visible = torch.ones(len(windows), 1, 10, 10).double().tril()
    counts = naive.kernel(visible, members)[0]
    uniform = naive.kernel(visible / visible.sum(-1, keepdim=True), members)[0]
    controls = field.controls[0]
    assert_close(controls.uniform.matrix(0, rows, rows, field.types), uniform)
    assert_close(
        controls.cooccurrence.matrix(0, rows, rows, field.types),
        counts / counts.sum(1, keepdim=True),
    )


def test_pair_mean_is_the_mean_attention_renormalised(decoder):
    windows = tiny.windows(200, 8, types=3)
    field = estimate(decoder, windows, context_kernel="pair-mean")
    attention = naive.activations(tiny.model("llama").double(), windows)[0][1][:, 2].numpy()
    ids, (i, j) = windows[0], np.indices((8, 8))
    kind = np.where(i == j, 0, np.where(j == 0, 1, 2))
    expected = np.zeros((8, 8))
    for a, b in zip(*np.tril_indices(8), strict=True):
        alike = (kind == kind[a, b]) & (j <= i) & (i > 0) & (windows[:, :, None] == ids[a])
        alike = alike & ((windows[:, None, :] == ids[b]) | (kind[a, b] < 2))
        expected[a, b] = attention[alike].mean()
    pattern = Expected(field.layers[1].context, field.labels(torch.tensor(windows[:1])))
    # transformers takes its softmax in float32.
    assert_close(
        head_matrix(pattern, 2)[0].numpy(),
        expected / expected.sum(1, keepdims=True),
        rtol=0,
        atol=1e-5,
    )


def test_rare_types_are_grouped_by_embedding():
    embeddings = torch.randn(40, 2) * 0.01 + torch.tensor([[1.0, 0], [-1, 0]]).repeat(20, 1)
    classes = assign_classes(torch.arange(40, 0, -1), embeddings, 8, seed=0)
    assert classes[:6].tolist() == list(range(6))
    assert len(classes[6::2].unique()) == len(classes[7::2].unique()) == 1
    assert classes[6] != classes[7]


def test_classes_follow_the_corpus_up_to_the_budget():
    counts = [default_class_count(tokens, 144, 2**30) for tokens in (10**3, 10**4, 10**8, 10**9)]
    assert counts[0] < counts[1] < counts[2] == counts[3]
    assert 8 * 144 * counts[3] ** 2 <= 2**30


def test_sums_stay_accurate_at_a_billion_tokens():
    """The state of a fit after 1e9 tokens takes more text, as exact arithmetic would."""
    backend = choose_backend(CPU)
    rows, steps = torch.tensor([[0] * 50 + [WIDE_ROWS]]), 2000
    means = TypeMeans(WIDE_ROWS + 1, 1, torch.float32, CPU)
    means.wide[:], means.table[:] = 1, 1
    # Zipf's law gives the first type 5% of the text, and the first narrow one under 0.01%.
    counts = torch.zeros(WIDE_ROWS + 1, dtype=torch.int64)
    counts[0], counts[-1] = 50_000_000, 100_000
    drawn = 1.5 + torch.randn(steps, *rows.shape, 1, generator=torch.Generator().manual_seed(0))
    for batch in drawn:
        backend.add_means(means, batch, TypeGroups(rows, counts))
    exact = [
        (5e7 + drawn[:, 0, :50].double().sum()) / counts[0],
        (1e5 + drawn[:, 0, 50].double().sum()) / counts[-1],
    ]
    errors = (means.result()[[0, -1], 0] - torch.stack(exact)).abs()
    epsilon = torch.finfo(torch.float32).eps
    assert errors[0] < epsilon and errors[1] < 3 * steps**0.5 * epsilon

    sums = backend.accumulator(1, 1, 1, 2, CPU)
    sums.pair[:] = 1e9
    small = GivenPattern(torch.full((1, 1000, 2, 2), 2.0**-10).tril(), causal=True)
    same = torch.zeros(1000, 2, dtype=torch.int64)
    backend.accumulate(small, Labels(same, same, False, True, same == 0), sums)
    assert sums.pair.item() == 1e9 + 1000 * 2.0**-10


def test_metrics_by_hand():
    measured = torch.tensor([[3.0, 4], [-3, -4]])
    assert_close(metrics.centred_cosines(2 * measured + 7, measured), torch.ones(2).double())
    assert_close(metrics.relative_errors(1.5 * measured, measured), torch.full((2,), 0.5).double())
    levels = np.arange(12.0).reshape(3, 4)
    assert metrics.rank_correlation(levels, -np.exp(levels)).value == pytest.approx(-1)


@pytest.mark.parametrize("remembered_bytes, rollouts", [(1 << 20, [3, 1]), (0, [3, 1, 1])])
def test_an_unseen_type_is_rolled_out_once_while_there_is_room(
    decoder, monkeypatch, remembered_bytes, rollouts
):
    field = estimate(decoder, tiny.windows(types=6), rounds=1)
    ids = (field.types.row_of_id[:-1] >= field.types.seen).nonzero()[:4, 0]
    afresh = unseen_values.UnseenValues(decoder, field).of(ids)
    monkeypatch.setattr(unseen_values, "REMEMBERED_BYTES", remembered_bytes)
    shared, sizes = unseen_values.UnseenValues(decoder, field, last_layer=1), []
    roll_out = shared._roll_out
    monkeypatch.setattr(shared, "_roll_out", lambda new: sizes.append(len(new)) or roll_out(new))
    for some in ([0, 1, 2], [3, 2, 0], [1, 3]):
        assert_close(shared.of(ids[some]), afresh[some, :2])
    assert sizes == rollouts


def test_tracking_fewer_types_changes_nothing_for_those_tracked(decoder, monkeypatch):
    windows = tiny.windows(40, types=30)

    def predictions():
        field = estimate(decoder, windows, classes=4, rounds=1, all_centroids=True)
        terms = budget_terms(decoder, field, windows)
        return torch.stack([rollout.centroid_rollout(decoder, field), *terms.values()])

    of_all = predictions()
    monkeypatch.setattr(type_table, "TRACKED_TYPES", 5)
    assert of_all.shape[2] > 6
    assert_close(predictions(), of_all[:, :, :6])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_padding_counts_for_nothing(backend, monkeypatch):
    """One window to a batch is cut to its own length, so there no pad is ever run."""
    monkeypatch.setenv("ATTNFIELD_BACKEND", backend)
    decoder, windows = Decoder(tiny.model("llama").double(), tiny.START), tiny.windows(20)
    for row, length in zip(windows, np.arange(20) % 9 + 2, strict=True):
        row[length:] = PADDING
    fields = [estimate(decoder, windows, rounds=2, batch_tokens=size) for size in (1, 200)]
    found = [[], []]
    for field, tensors in zip(fields, found, strict=True):
        map_tensors(field, tensors.append)
    assert fields[1].types.counts.sum() == (windows != PADDING).sum()
    # Transformers computes rotary angles and RMS norms in float32.
    assert_close(*found, equal_nan=True, rtol=1e-5, atol=1e-5)
