"""A lone item serves as a list of one, and what would be misread is refused."""

import pytest
import tiny
import torch

import attnfield as af


@pytest.mark.parametrize("column", ["token", "id"])
def test_a_lone_token_is_not_read_letter_by_letter(field, column):
    commonest = field.to_frame().to_dict("records")[1]
    assert list(field.kernel(0, 0, commonest[column]).columns) == [commonest["token"]]


def test_labels_take_the_ids_that_a_model_gives(field):
    assert field.labels(torch.tensor([299, 300])) == field.labels([299, 300])


def test_a_lone_method_or_revision_is_a_list_of_one(field, folder):
    found = af.function_vector(field, tiny.pairs(), methods="deviation", shots=1, count=4)
    assert list(found.vectors) == ["deviation"]
    run = af.over_revisions(folder, "model", folder / "fit.jsonl", context=32, max_tokens=1500)
    assert [row["revision"] for row in run.rows] == ["model"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda field: field.kernel(0, 0, top=-5), "top must be"),
        (lambda field: field.kernel(0, 0, [3.0]), "tokens must list whole numbers"),
        (lambda field: field.tokenize([]), "no texts"),
        (lambda field: af.reliance(field, task=tiny.pairs(), levels=[0, 1.5]), "numbers of shots"),
        (lambda field: af.reliance(field, levels=1), "two levels"),
        (lambda field: af.reliance(field, seed=-1), "--seed"),
        (lambda field: af.function_vector(field, tiny.pairs(), seed=-1), "--seed"),
        (lambda field: af.attribute(field, ["the of"]).curves(seed=-1), "--seed"),
    ],
)
def test_a_bad_argument_is_named(field, call, message):
    with pytest.raises(af.AttnfieldError, match=message):
        call(field)
