"""A compact field is small, serves every study, and loses nothing more when it is saved again."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import attnfield as af
from attnfield.fields import compaction
from attnfield.fields.decoding import Decoder
from attnfield.fields.tree import flatten
from attnfield.simulator import synthetic as sim


@pytest.fixture(scope="module")
def compact_file(folder, tmp_path_factory):
    """The tiny field with every tensor coded that a large one's would be."""
    path = tmp_path_factory.mktemp("compact") / "tiny.field"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compaction, "LEAST_NUMBERS", 0)
        af.load(folder / "tiny.field").compact().save(path)
    return path


def test_a_compact_field_is_small_and_predicts_as_well(tmp_path):
    """Small beside a kernel's own sampling noise, which a second fit shows."""
    language, model = sim.Zipf(400), sim.SyntheticModel(400, sim.Head(sim.LagDecay(scale=2)))
    fields = [
        af.fit(model, language.sample(600, 64, seed=s), classes=400, rounds=1) for s in (0, 1)
    ]
    fields[0].save(tmp_path / "whole")
    fields[0].compact().save(tmp_path / "compact")
    assert 5 * (tmp_path / "compact").stat().st_size < (tmp_path / "whole").stat().st_size
    assert af.info(tmp_path / "compact")["compact"] and "compact" not in af.info(tmp_path / "whole")
    whole, other, compact = (
        field.kernel(0, 0, range(30)) for field in (*fields, af.load(tmp_path / "compact"))
    )
    assert 0 < np.square(compact - whole).sum().sum() < np.square(other - whole).sum().sum()


def test_every_tensor_keeps_its_shape_and_type(field, compact_file):
    whole, compact = (dict(flatten(f.mean_field)) for f in (field, af.load(compact_file)))
    assert {n: (t.shape, t.dtype) for n, t in whole.items()} == {
        n: (t.shape, t.dtype) for n, t in compact.items()
    }
    assert torch.equal(whole["layers.1.baseline"], compact["layers.1.baseline"])
    assert not torch.equal(whole["layers.1.values"], compact["layers.1.values"])


STUDIES = {
    "deviation": (lambda field, held: af.deviation(field, probe="induction"), "score"),
    "rollout": (lambda field, held: af.rollout(field, held), "relative_error"),
    "substitution": (lambda field, held: af.substitution_losses(field, held), "loss"),
    "head_sweep": (lambda field, held: af.head_sweep(field, held, max_tokens=200), "loss"),
    "attribute": (lambda field, held: af.attribute(field, "the zq of the"), "score"),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_gives_nearly_the_same(folder, field, compact_file, name):
    study, column = STUDIES[name]
    whole, compact = (study(f, folder / "held.jsonl").to_frame() for f in (field, compact_file))
    assert not whole[column].equals(compact[column])
    assert np.median(abs(compact[column] / whole[column] - 1)) < 0.05


def test_the_other_studies_take_it(field, compact_file):
    compact = af.load(compact_file)
    for study in (
        af.Field.heads,
        lambda one: af.compare(one, field),
        lambda one: af.function_vector(one, tiny.pairs(), shots=2, count=4),
        lambda one: af.reliance(one, count=2),
    ):
        whole, coded = (study(one).to_frame().select_dtypes("number") for one in (field, compact))
        assert whole.shape == coded.shape and coded.notna().any().equals(whole.notna().any())


def test_saving_again_keeps_the_codes_of_unchanged_tensors(compact_file, tmp_path):
    af.load(compact_file).compact().save(tmp_path / "again")
    assert_close(load_file(tmp_path / "again"), load_file(compact_file), rtol=0, atol=0)
    field = af.load(compact_file)
    field.mean_field.layers[1].values.mul_(2)
    inputs = field.mean_field.inputs + 1
    replace(field, mean_field=replace(field.mean_field, inputs=inputs)).save(tmp_path / "edited")
    stored = load_file(tmp_path / "edited")
    assert torch.equal(stored["layers.1.values"], field.mean_field.layers[1].values)
    assert torch.equal(stored["inputs"], inputs) and "layers.2.values" not in stored


def test_compacting_and_saving_decode_no_table(field, compact_file, tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "LEAST_NUMBERS", 0)
    monkeypatch.setattr(Decoder, "__call__", lambda _: pytest.fail("decoded"))
    field.compact().save(tmp_path / "first")
    af.load(compact_file).compact().save(tmp_path / "again")
    assert_close(load_file(tmp_path / "first"), load_file(tmp_path / "again"), rtol=0, atol=0)


def test_a_tensor_first_used_in_inference_mode_can_enter_a_gradient(compact_file):
    field = af.load(compact_file).mean_field
    with torch.inference_mode():
        values = field.layers[0].values
    weight = torch.ones((), requires_grad=True)
    (weight * values).sum().backward()
    assert_close(weight.grad, values.sum())


def test_a_field_of_some_layers_and_grouped_queries_compacts(monkeypatch):
    monkeypatch.setattr(compaction, "LEAST_NUMBERS", 0)
    field = af.fit(tiny.model("llama"), tiny.windows(200), layers=[1], rounds=1, dtype="float64")
    whole, compact = (af.deviation(f, tiny.windows(seed=1)) for f in (field, field.compact()))
    assert compact.meta["mean_score"] == pytest.approx(whole.meta["mean_score"], rel=0.05)


def test_rows_decoded_for_a_batch_are_those_of_the_whole_tensor(compact_file):
    partly, whole = (af.load(compact_file).mean_field.layers[1] for _ in range(2))
    for rows in (torch.tensor([[0, 5, 5]]), torch.tensor([[9, 5, 2]])):
        assert_close(partly.values_for(rows)[rows], whole.values[rows])
        assert_close(partly.context_for(rows).pair[:, rows], whole.context.pair[:, rows])
        assert torch.equal(partly.context_for(rows).offset, whole.context.offset)
    assert not {"values", "context"} & set(vars(partly))
    assert whole.values_for(rows) is whole.values and whole.context_for(rows) is whole.context


def test_a_calibrated_compact_field_stays_compact(folder, compact_file, tmp_path):
    af.calibrate(compact_file, folder / "held.jsonl", out=tmp_path / "a")
    before, after = (
        {name: tensor for name, tensor in load_file(path).items() if "/" in name}
        for path in (compact_file, tmp_path / "a")
    )
    assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "study",
    [
        af.Field.heads,
        lambda field: field.spectrum(1, 2),
        lambda field: field.kernel_entries(1, 2),
        lambda field: af.compare(field, field),
        lambda field: af.deviation(field, "the of the"),
        lambda field: af.calibrate(field, tiny.documents(8, seed=5)),
    ],
)
def test_a_light_study_decodes_no_large_table_whole(compact_file, study):
    layers = (field := af.load(compact_file)).mean_field.layers.values()
    study(field)
    assert not any("context" in vars(layer) or "table" in vars(layer.corpus) for layer in layers)


def test_a_table_that_was_read_whole_and_edited_is_used(compact_file):
    corpus = af.load(compact_file).mean_field.layers[1].corpus
    rows, diagonal = corpus.table_rows(2, slice(None)), corpus.table_diagonal()
    corpus.table.mul_(2)
    assert_close(corpus.table_rows(2, slice(None)), 2 * rows)
    assert_close(corpus.table_diagonal(), 2 * diagonal)


def test_threads_that_first_read_a_compact_field_together_get_their_own_rows(
    compact_file, monkeypatch
):
    whole = af.load(compact_file).mean_field.layers[0].context.pair
    layer, both, at = af.load(compact_file).mean_field.layers[0], Barrier(2), Decoder.at

    def own_tensor(decoder, rows):
        """As when both threads find that nothing has been decoded yet."""
        tensor = at(Decoder(decoder.code), rows)
        both.wait()
        return tensor

    monkeypatch.setattr(Decoder, "at", own_tensor)
    rows = torch.arange(4).chunk(2)
    with ThreadPoolExecutor(2) as pool:
        kernels = list(pool.map(layer.context_for, rows))
    for kernel, own in zip(kernels, rows, strict=True):
        torch.testing.assert_close(kernel.pair[:, own], whole[:, own])
    assert "pair" not in vars(vars(layer)["_partial_context"])
