"""Past a limit, a command or a call refuses before it makes anything of that size."""

import re
import tracemalloc

import pytest
import tiny
import typer.main

import attnfield as af
from attnfield.cli import app
from attnfield.cli.options import integers

HUGE = 10**9
FIT = "fit {fit} --model {model} --out {tmp}/a "
COMMANDS = {
    FIT + f"--layers 0-{HUGE}": "--layers.*limit of 1,048,576",
    FIT + "--layers 0-1000000": r"layers must be among 0 to 2, not .{1,60}$",
    FIT + "--layers 2-1,0": "--layers.*runs backwards",
    FIT + "--table-budget inf": "table.budget",
    FIT + "--table-budget nan": "table.budget",
    FIT + f"--rounds {HUGE}": "rounds",
    FIT + f"--classes {HUGE}": "--classes",
    FIT + f"--max-tokens {HUGE**3}": "--max-tokens",
    f"deviation {{field}} --text the --positions 0-{HUGE}": "--positions.*limit",
    "deviation {field} --text the --positions 0-1000000": "^.{1,200}$",
    f"deviation {{field}} --probe induction --count {HUGE}": "--count",
    f"deviation {{field}} --task {{task}} --shots {HUGE}": "--shots",
    f"reliance {{field}} --count {HUGE}": "--count",
    f"substitute {{field}} {{held}} --positions 0-{HUGE}": "--positions.*limit",
    f"function-vector {{field}} --task {{task}} --count {HUGE}": "--count",
    f"attribute {{field}} {{held}} --positions 0-{HUGE}": "--positions.*limit",
    f"attribute {{field}} {{held}} --exact {HUGE}": "--exact",
    f"calibrate {{field}} {{held}} --out {{tmp}}/a --max-tokens {HUGE**3}": "--max-tokens",
    "function-vector {field} --task {task} --shots 20 --count 2": "--shots",
    f"heads {{field}} --pairs {HUGE}": "--pairs",
    f"training --steps {HUGE}": "--steps",
}
CALLS = {
    "layers": lambda field: af.fit(tiny.model(), tiny.windows(), layers=range(HUGE)),
    "budget": lambda field: af.fit(tiny.model(), tiny.windows(), table_budget=float("inf")),
    "rounds": lambda field: af.fit(tiny.model(), tiny.windows(), rounds=HUGE),
    "positions": lambda field: af.deviation(field, "the", positions=range(HUGE)),
    "positions.": lambda field: af.substitution_losses(
        field, tiny.windows(), positions=range(HUGE)
    ),
    "positions..": lambda field: af.attribute(field, "the", positions=range(HUGE)),
    "positions...": lambda field: af.substitute(
        tiny.model(), field, "1.1", positions=range(HUGE)
    ).__enter__(),
    "count": lambda field: af.deviation(field, probe="induction", count=HUGE),
    "count.": lambda field: af.reliance(field, count=HUGE),
    "count..": lambda field: af.function_vector(field, tiny.pairs(), count=HUGE),
    "shots": lambda field: af.deviation(field, task=tiny.pairs(), shots=HUGE),
    "steps": lambda field: af.training(steps=HUGE),
}
SPEC = """
{top}
[language]
{language}
[model]
{model}
[[heads]]
parts = [{{ {part} }}]
"""
SMALL = {"top": "", "language": 'kind = "zipf"\ntypes = 4', "model": "", "part": 'kind = "block"'}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(run, command):
    code, _ = run(command)
    message = code if isinstance(code, str) else run.stderr.splitlines()[-1]
    assert code != 0 and re.search(COMMANDS[command], message)
    own = typer.main.get_command(app).commands[command.split()[0]].params
    assert set(re.findall(r"--[a-z-]+", message)) <= {*one.opts for one in own}


@pytest.mark.parametrize("name", CALLS)
def test_calls(field, name):
    with pytest.raises(af.AttnfieldError, match=f"{name}.*(limit|from 1 to)"):
        CALLS[name](field)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (FIT, "lower --classes, or lower --max-tokens, or choose fewer --layers"),
        ("error-budget {fit} --model {model}", "lower --classes, or lower --max-tokens"),
        ("training {fit} --revisions {model} --out {tmp}", "lower --max-tokens"),
    ],
)
def test_a_lack_of_room_names_the_options_that_there_are(run, monkeypatch, command, advice):
    monkeypatch.setattr("attnfield.runtime.resources.free_memory", lambda _: 0)
    assert run(command)[0].endswith(f"is free: {advice}")


def test_lists_of_numbers():
    assert integers("0-2, 7,-3--2,-1", "--positions") == [0, 1, 2, 7, -3, -2, -1]


@pytest.mark.parametrize(
    "change",
    [
        {"top": "context = 1000000"},
        {"top": f"windows = {HUGE}"},
        {"top": "windows = 8000\ncontext = 16000", "model": "layers = 9"},
        {"top": "a = " + "[" * 5000 + "]" * 5000},
        {"top": "a" + ".a" * 50_000 + " = 1"},
        {"top": "b = { a" + ".a" * 50_000 + " = 1 }"},
        {"language": 'kind = "random-markov"\ntypes = 20000'},
        {"language": 'kind = "induction"\ntypes = 20000'},
        {"language": f'kind = "zipf"\ntypes = {HUGE}'},
        {"language": 'kind = "zipf"\ntypes = 20000'},
        {"language": 'kind = "zipf"\ntypes = 5000', "part": 'kind = "sink"'},
        {"language": f'kind = "topics"\ntypes = 4\ntopics = {HUGE}'},
        {"model": f"layers = {HUGE}"},
        {"model": f"width = {HUGE}"},
        {"model": "layers = 1000\nwidth = 8000"},
        {"part": f'kind = "low-rank", rank = {HUGE}'},
    ],
    ids=lambda change: str(change)[:40],
)
def test_specs(tmp_path, change):
    (tmp_path / "a.toml").write_text(SPEC.format(**SMALL | change))
    simulate = af.simulate
    tracemalloc.start()
    with pytest.raises(af.AttnfieldError, match=r"limit of [\d,]+"):
        simulate(tmp_path / "a.toml")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("command", ["deviation {field} --task", FIT])
def test_nested_json(run, tmp_path, command, depth):
    (tmp_path / "a.json").write_text('{"a":' * depth + "1" + "}" * depth)
    assert "a.json, line 1: nested more deeply than the limit" in run(command + " {tmp}/a.json")[0]
