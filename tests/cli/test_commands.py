"""The command line: its JSON, its tables, its files and its errors."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import attnfield as af

ROWS = {
    "rollout {field} {held}": "predictor layer cosine relative_error",
    "rollout {field} {held} --contexts {fit} --no-controls": "predictor cosine_low cosine_high",
    "error-budget {fit} --model {model} --context 32": "layer term size share",
    "deviation {field} --probe induction": "layer head score routing values",
    "deviation {field} --task {task} --shots 2": "layer head score routing values",
    "deviation {field} --text 'the [red]of'": "layer head score routing values interaction",
    "deviation {field} --text 'the of' --by token": "layer head position token unseen score",
    "deviation {field} --text 'the of' --by layer": "layer score routing",
    "deviation {field} --text 'the of' --by key --head 1.2": "token actual expected",
    "deviation {field} --text 'the of' --by geometry": "layer token cosine relative_error",
    "reliance {field} --count 3": "probe level score reliance",
    "substitute {field} {held} --heads 1.1,2.0 --positions 1-9 --max-tokens 300": "mode loss",
    "substitute {field} {held} --sweep --heads 2 --max-tokens 200": "layer head mode loss_increase",
    "function-vector {field} --task {task} --shots 2 --count 4": "method accuracy seconds",
    "training --steps 1 --out {tmp}": "step loss corpus_loss context_loss induction_score",
    "info {field}": "layer",
}
ERRORS = {
    "fit {tmp}/none.txt --model {model} --out {tmp}/a": "none.txt: no such file",
    "fit {task} --model {tmp}/none --out {tmp}/a": "--text-field (fields: 'input', 'output')",
    "fit {fit} --model {tmp}/none --out {tmp}/a": "does not exist",
    "fit {fit} --model nobody/nothing --out {tmp}/a": "cannot load the model of 'nobody/nothing'",
    "fit {tmp}/empty.txt --model {model} --out {tmp}/a": "holds no text",
    "fit {fit} --model {model} --out {tmp}/a --max-tokens 100": "too short",
    "fit {fit} --model {model} --out {tmp}/a --context 999": "longer than the model's limit of 160",
    "fit {fit} --model {model} --out {tmp}/a --layers 7": "layers must be among 0 to 2",
    "fit {fit} --model {model} --out {tmp}/a --device cuda:99": "not available",
    "fit {fit} --model {model} --out {tmp}/a --dtype int8": "dtype must be",
    "fit {fit} --model {model} --out {field}": "exists",
    "info {fit}": "not a field",
    "deviation {field} --text ''": "empty",
    "deviation {field} --text " + "z" * 80: "windows of 64",
    "deviation {field} --task {tmp}/empty.json": "no pairs",
    "substitute {field} {held} --heads 1.9": "head 1.9 does not exist",
    "substitute {field} {held} --modes magic": "mode must be",
    "figures --only nothing --out {tmp}": "no figure 'nothing'",
}


@pytest.mark.parametrize("command", ROWS)
def test_json_and_table(run, command):
    code, out = run(command + " --json")
    result = json.loads(out)
    assert code == 0 and set(result) == {"meta", "rows"}
    assert set(ROWS[command].split()) <= set(result["rows"][0])
    code, out = run(command)
    assert code == 0 and ROWS[command].split()[0] in out


@pytest.mark.parametrize("command", ERRORS)
def test_bad_input_gets_one_line(run, tmp_path, command):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "empty.json").write_text("[]")
    message, out = run(command)
    assert ERRORS[command] in message and "\n" not in message and not out
    assert not (tmp_path / "a").exists()


def test_fit_gives_what_python_gives(run, field, tmp_path):
    _, out = run("fit {fit} --model {model} --context 64 --rounds 2 --out {tmp}/a --json")
    assert json.loads(out)["meta"]["tokens"] == field.meta["tokens"]
    assert af.load(tmp_path / "a").kernel(1, 1).equals(field.kernel(1, 1))


def test_deviation_writes_a_page_a_table_or_vectors(run, tmp_path):
    for name in ("a.html", "a.csv", "a.npz"):
        assert (
            run("deviation {field} --text '=the' --by token --head 1.2 --out {tmp}/" + name)[0] == 0
        )
    assert "Deviation in model" in (tmp_path / "a.html").read_text()
    assert pd.read_csv(tmp_path / "a.csv").token.tolist() == ["'=", "the"]
    assert np.load(tmp_path / "a.npz")["routing"].shape == (3, 24)


def test_analyze_scores_held_out_text_and_opens_its_report_with_the_findings(run, tmp_path):
    code, out = run("analyze {fit} --model {model} --context 32 --out {tmp} --json")
    result, page = json.loads(out), (tmp_path / "report.html").read_text()
    last = next(
        row for row in result["rows"] if (row["predictor"], row["layer"]) == ("centroid", 3)
    )
    assert code == 0 and not result["meta"]["in_sample"]
    assert f"{last['cosine']:.2f} after layer 2, the last" in page


def test_figures_are_made_once_and_drawn_again_from_the_cache(run, tmp_path, monkeypatch):
    names = ["rollout", "geometry", "kernel"]
    command = "figures {fit} --model {model} --context 32 --out {tmp} --only " + ",".join(names)
    assert run(command)[0] == 0
    assert {path.name for path in tmp_path.glob("*.*")} == {
        f"{n}.{k}" for n in names for k in ("pdf", "png", "csv")
    }
    numbers = (tmp_path / "rollout.csv").read_text()
    monkeypatch.setattr(af, "fit", lambda *_, **__: pytest.fail("fitted"))
    assert run(command)[0] == 0 and (tmp_path / "rollout.csv").read_text() == numbers
    with pytest.raises(pytest.fail.Exception, match="fitted"):
        run(command.replace("{fit}", "{held}"))


@pytest.mark.parametrize("arguments", ["--help", "--version", "fit", "info {field}"])
def test_quick_commands_import_nothing_heavy(folder, arguments):
    words = arguments.format(field=folder / "tiny.field").split()
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attnfield", *words],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numba", "pandas", "matplotlib"}
