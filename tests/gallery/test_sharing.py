"""The figures share each model's weights, texts, field and passes, and are right for it."""

import shutil
from collections import Counter

import pandas as pd
import pytest

import attnfield as af
from attnfield.gallery import results
from attnfield.inputs import tokenised
from attnfield.simulator.pretrained import loading
from attnfield.studies import fit, rollout
from attnfield.theory.analysis import closure

COSTLY = {
    "load_weights": loading,
    "spool_documents": tokenised,
    "estimate": fit,
    "measure_groups": rollout,
    "ensemble_rollout": rollout,
    "centroid_rollout": rollout,
    "closure_rollout": closure,
}


@pytest.fixture
def draw(folder, tmp_path, monkeypatch):
    """Makes some figures, and counts the costly calls."""
    calls = Counter()
    for name, module in COSTLY.items():

        def counted(*given, name=name, real=getattr(module, name), **options):  # noqa: B008
            calls[name] += 1
            return real(*given, **options)

        monkeypatch.setattr(module, name, counted)
    monkeypatch.setattr("attnfield.figures.sheets.save_figure", lambda *_: None)

    def make(only, out=tmp_path, models=(folder / "model",), context=32):
        calls.clear()
        af.make_figures(out, only=only, corpus=folder / "fit.jsonl", models=models, context=context)
        return dict(calls)

    return make


def test_each_model_is_read_fitted_and_measured_once(draw, folder, tmp_path):
    models = folder / "model", shutil.copytree(folder / "model", tmp_path / "other")
    (models[1] / "notes.txt").write_text("Other files make it another model.")
    only = ["rollout", "ladder", "geometry", "kernel", "deviation", "interventions"]
    kernels, laws = 1 + len(rollout.CONTROLS), len(rollout.RUNGS)
    assert draw(only, models=models, context=160) == {
        **dict.fromkeys(COSTLY, 2),
        "centroid_rollout": 2 * kernels,
        "closure_rollout": laws + 1,
    }


def test_the_ladder_leaves_the_rollouts_that_would_be_computed_alone(draw, tmp_path):
    assert draw("rollout", tmp_path / "alone")["closure_rollout"] == 1
    draw("ladder")
    assert draw("rollout") == {"spool_documents": 1}
    alone, shared = (pd.read_csv(out / "rollout.csv") for out in (tmp_path / "alone", tmp_path))
    pd.testing.assert_frame_equal(alone, shared)


def test_the_losses_know_which_windows_share_a_document(draw, monkeypatch):
    def check(bound, text, **_):
        assert text.window_count == 1000 // 31 > len(set(text.documents()))
        raise StopIteration

    monkeypatch.setattr(results, "_SUBSTITUTION_TOKENS", 1000)
    monkeypatch.setattr(af, "substitution_losses", check)
    with pytest.raises(StopIteration):
        draw("interventions")
