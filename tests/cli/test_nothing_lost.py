"""No output replaces an input, a failed or killed write loses nothing, and no cache is stale."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny

import attnfield as af
from attnfield.figures.output import panels, save_figure
from attnfield.figures.tables import write_csv
from attnfield.runtime.atomic import replacing, require_writable, write_text
from attnfield.runtime.names import distinct_names
from attnfield.runtime.result_cache import cached, model_state
from attnfield.studies.training.revisions import step_of

PAUSED_WRITER = """
import sys, pathlib
from attnfield.runtime.atomic import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


@pytest.fixture
def inputs(folder, tmp_path, monkeypatch):
    """Files under the names that commands write, in the working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "model", "model")
    shutil.copy(folder / "fit.jsonl", "c.jsonl")
    (tmp_path / "set").mkdir()
    shutil.copy("c.jsonl", "set/train.jsonl")
    shutil.copy(folder / "tiny.field", "a.field")
    for name in ("training.csv", "rollout.csv", "report.html"):
        pd.DataFrame({"text": tiny.documents()}).to_csv(name, index=False)
    for name in ("task.csv", "kernel.csv"):
        pd.DataFrame(tiny.pairs(), columns=["input", "output"]).to_csv(name, index=False)
    shutil.copy("training.csv", "set")
    shutil.copy(tiny.ROOT / "examples/rollout.toml", "spec.csv")
    (tmp_path / "link.csv").symlink_to("task.csv")
    os.link("task.csv", "hard.csv")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "deviation a.field --task task.csv --out task.csv",
        "deviation a.field --task task.csv --out link.csv",
        "deviation a.field --task hard.csv --out model/../task.csv",
        "training training.csv --revisions model --out .",
        "training set --revisions model --out set",
        "simulate spec.csv --out .",
        "figures rollout.csv --model model --out .",
        "figures c.jsonl --model model --task kernel.csv --out .",
        "fit c.jsonl --model model --out c.jsonl",
        "fit c.jsonl --model model --out c.jsonl --overwrite",
        "fit c.jsonl --model model --out model/model.safetensors --overwrite",
        "fit hf://set --model model --out set/train.jsonl --overwrite",
        "calibrate a.field c.jsonl --out a.field --overwrite",
        "calibrate a.field c.jsonl --out c.jsonl --overwrite",
        "calibrate a.field c.jsonl --out model/config.json --overwrite",
        "compact a.field --out a.field --overwrite",
        "attribute a.field training.csv --out training.csv",
        "attribute a.field training.csv --curves training",
        "deviation a.field --prompts training.csv --out training.csv",
        "analyze report.html --model model --out .",
        "analyze c.jsonl --model model --field c.jsonl --overwrite",
    ],
)
def test_no_output_replaces_an_input(run, inputs, command):
    before = inputs()
    assert "would destroy the input" in run(command)[0]
    assert inputs() == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: af.fit("model", "c.jsonl", out="c.jsonl", overwrite=True),
        lambda: af.fit("model", ["c.jsonl"], out="model/config.json", overwrite=True),
        lambda: af.calibrate("a.field", "c.jsonl", out="a.field", overwrite=True),
        lambda: af.calibrate(af.load("a.field"), "c.jsonl", out="a.field", overwrite=True),
        lambda: af.analyze("c.jsonl", "model", field_path="c.jsonl", overwrite=True),
        lambda: af.make_figures(".", corpus="c.jsonl", models=["model"], tasks={"a": "kernel.csv"}),
    ],
)
def test_nor_does_one_in_python(inputs, call):
    before = inputs()
    with pytest.raises(af.AttnfieldError, match="would destroy the input"):
        call()
    assert inputs() == before


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_, path, **__):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", fill_the_disk)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fill_the_disk)
    old = [tmp_path / name for name in ("a.csv", "a.pdf", "a.png")]
    for path in old:
        path.write_text("old")
    with pytest.raises(af.AttnfieldError, match=r"cannot write .*a.csv: No space"):
        write_csv(pd.DataFrame({"a": [1]}), old[0])
    with pytest.raises(af.AttnfieldError, match="No space"):
        save_figure(panels(1, 1)[0], tmp_path / "a")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(old, "old")


def test_a_rerun_removes_a_killed_draft_and_nothing_else(tmp_path):
    path, own = tmp_path / "a", tmp_path / ".a.backup"
    own.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PAUSED_WRITER, path], **pipes) as writer:
        writer.stdout.readline()
        write_text(path, "meanwhile")
        assert [draft.read_text() for draft in tmp_path.glob(".*/a")] == ["half"]
        writer.kill()
    assert path.read_text() == "meanwhile"
    require_writable(path, overwrite=True)
    assert set(tmp_path.iterdir()) == {path, own}


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    path, link = tmp_path / ("n" * 250), tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with replacing(link) as outer:
        write_text(link, "inner")
        outer.write_text("outer")
    assert link.is_symlink() and path.read_text() == "outer"
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(af.AttnfieldError, match="not an ordinary file"):
        write_text(tmp_path / "pipe", "text")


def test_vectors_go_to_the_very_name_given(run, tmp_path):
    assert run("deviation {field} --text the --head 1.2 --out {tmp}/V.NPZ")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["V.NPZ"]
    assert np.load(tmp_path / "V.NPZ")["routing"].shape == (2, 24)


def rewrite_in_place(model, seed):
    """Other weights, under the same size and time, as `cp -p` or an archive leaves them."""
    before = (model / "model.safetensors").stat()
    tiny.model(seed=seed).save_pretrained(model.parent / "new")
    shutil.copyfile(model.parent / "new/model.safetensors", model / "model.safetensors")
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def test_figures_follow_the_weights_and_keep_models_of_one_name_apart(folder, tmp_path):
    models = [shutil.copytree(folder / "model", tmp_path / run / "final") for run in "ab"]

    def draw():
        options = {"corpus": folder / "fit.jsonl", "context": 32, "max_tokens": 1000}
        af.make_figures(tmp_path, only="rollout", models=models, **options)
        panels = pd.read_csv(tmp_path / "rollout.csv").groupby("panel").cosine
        return {name: table.tolist() for name, table in panels}

    first = draw()
    assert list(first) == ["a/final", "b/final"] and first["a/final"] == first["b/final"]
    rewrite_in_place(models[1], seed=1)
    second = draw()
    assert second["a/final"] == first["a/final"] != second["b/final"]


def test_an_adapter_is_known_by_its_base_too(folder, tmp_path):
    base = shutil.copytree(folder / "model", tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{base}"}}')
    before = model_state(str(tmp_path))
    rewrite_in_place(base, seed=1)
    assert model_state(str(tmp_path)) != before


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    assert cached(tmp_path, "a", [1], lambda: 5) == cached(tmp_path, "a", [1], lambda: 6) == 5
    next(tmp_path.iterdir()).write_text("{")
    assert cached(tmp_path, "a", [1], lambda: 7) == 7


def test_names_are_as_short_as_they_can_be():
    paths = ["x/a.csv", "x/a.json", "y/b.csv", "z/b.csv", "c.csv", "./c.csv", "b.csv"]
    names = ["a.csv", "a.json", "y/b.csv", "z/b.csv", "c", "b.csv"]
    assert list(distinct_names(paths, stems=True)) == names


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("step500", 500),
        ("step10k", 10_000),
        ("Step_1.5K", 1500),
        ("step2M", 2_000_000),
        ("step1e4", 10_000),
        ("checkpoint-10_000", 10_000),
        ("runs/70m-step3000", 3000),
        ("stage1-step1000-tokens4B", 1000),
        ("step1000_410m", 1000),
        ("2000", 2000),
        ("step10b", None),
        ("2024-05-01", None),
        ("main", None),
    ],
)
def test_a_revision_gives_the_step_that_it_states(name, step):
    assert step_of(name) == step


def test_a_tilde_is_the_home_in_a_field_and_never_a_new_folder(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(folder))
    assert "a new folder called ~" in run("compact ~/tiny.field --out=~/small.field")[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("config", ["{", "[]", '{"base_model_name_or_path": 1}'])
def test_a_stray_adapter_config_beside_a_whole_model_is_passed_over(folder, tmp_path, config):
    model = shutil.copytree(folder / "model", tmp_path / "model")
    (model / "adapter_config.json").write_text(config)
    assert len(model_state(str(model))) == len(list(model.iterdir()))
