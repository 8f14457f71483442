"""The suite's commands. A floor is a process that loads what the command must, and then the
same work from Python."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import attnfield as af
from attnfield import defaults
from benchmarks.cases import Case
from benchmarks.workload import SAMPLE

SENTENCE = "When Mary and John went out, John gave it to"
SPEC = min((Path(__file__).parents[1] / "examples").glob("*.toml"))
_TOKENIZER = "import sys, torch, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1])"
_WEIGHTS = "t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)"
_LOADS = {
    "Python": "",
    "torch": "import torch",
    "the tokenizer": _TOKENIZER,
    "the model": f"{_TOKENIZER}; {_WEIGHTS}",
}


def _python(*arguments, check=True):
    subprocess.run([sys.executable, *map(str, arguments)], check=check, capture_output=True)


def _command(*arguments, check=True, **options):
    flags = [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)]
    return partial(_python, "-m", "attnfield", *arguments, *flags, check=check)


def _case(command, call=None, loading="the model", model=""):
    def floor():
        _python("-c", _LOADS[loading], model)
        if call:
            call()

    return Case(f"loading {loading}" + (", and the call" if call else ""), command, floor)


def command_cases(given):
    source, bound, corpus, tokens = given.source, given.bound, given.corpus, given.tokens
    name, path, folder, task, load = source.name, given.path, given.folder, given.task, given.load
    prompts, case, out = given.prompts, partial(_case, model=name), folder / "written"
    half, quarter, eighth = ({"max_tokens": tokens // part} for part in (2, 4, 8))
    many, few = {"count": tokens // 512}, {"count": tokens // 1024}
    new_folder = partial(tempfile.mkdtemp, dir=folder)  # Figures would find their cache.
    cases = {
        "fit": case(
            _command("fit", corpus, "--overwrite", model=name, max_tokens=tokens, out=out),
            lambda: af.fit(source, corpus, max_tokens=tokens, out=out, overwrite=True),
        ),
        "calibrate": case(
            _command("calibrate", path, given.held_out, "--overwrite", out=out),
            lambda: af.calibrate(bound, given.held_out, out=out, overwrite=True),
        ),
        "compact": case(
            _command("compact", path, "--overwrite", out=out),
            lambda: load().compact().save(out, overwrite=True),
            "torch",
        ),
        "heads": case(_command("heads", path), lambda: load().heads(), "the tokenizer"),
        "spectrum": case(_command("spectrum", path, "0.0"), lambda: load().spectrum(0, 0), "torch"),
        "compare": case(_command("compare", path, path), lambda: af.compare(path, path), "torch"),
        "info": case(_command("info", path), loading="Python"),
        "analyze": case(
            _command("analyze", corpus, model=name, out=folder, **half),
            lambda: af.analyze(corpus, source, out=folder, **half),
        ),
        "rollout": case(
            _command("rollout", path, corpus, "--no-controls", **quarter),
            lambda: af.rollout(bound, corpus, controls=False, **quarter),
        ),
        "error-budget": case(
            _command("error-budget", corpus, model=name, **quarter),
            lambda: af.error_budget(source, corpus, **quarter),
        ),
        "deviation --text": case(
            _command("deviation", path, text=SENTENCE), lambda: af.deviation(bound, SENTENCE)
        ),
        "deviation --probe": case(
            _command("deviation", path, probe="induction", **many),
            lambda: af.deviation(bound, probe="induction", **many),
        ),
        "deviation --prompts": case(
            _command("deviation", path, prompts=prompts),
            lambda: af.deviation(bound, af.Prompts(prompts)),
        ),
        "deviation --by prompt": case(
            _command("deviation", path, prompts=prompts, by="prompt", positions=-1),
            lambda: af.deviation_vectors(bound, af.Prompts(prompts), positions=-1),
        ),
        "attribute": case(
            _command("attribute", path, prompts), lambda: af.attribute(bound, af.Prompts(prompts))
        ),
        "reliance": case(_command("reliance", path, **few), lambda: af.reliance(bound, **few)),
        "substitute CORPUS": case(
            _command("substitute", path, corpus, modes="context", **eighth),
            lambda: af.substitution_losses(bound, corpus, modes=["context"], **eighth),
        ),
        "substitute --prompts": case(
            _command("substitute", path, prompts=prompts, modes="context"),
            lambda: af.substitution_losses(bound, af.Prompts(prompts), modes=["context"]),
        ),
        "function-vector": case(
            _command("function-vector", path, task=task, shots=4, methods="deviation", **many),
            lambda: af.function_vector(bound, task, shots=4, methods=["deviation"], **many),
        ),
        "figures": case(
            lambda: _command(
                "figures", corpus, only="kernel", model=name, out=new_folder(), **quarter
            )(),
            lambda: af.make_figures(
                new_folder(), only="kernel", corpus=corpus, models=[name], **quarter
            ),
        ),
    }
    return {f"attnfield {command}": case for command, case in cases.items()}


def sizeless_cases(given):
    """Those that have one size, and do not depend on the model."""
    out = given.folder
    return {
        "attnfield --help": _case(_command("--help"), loading="Python"),
        "attnfield --version": _case(_command("--version"), loading="Python"),
        "a usage error": _case(_command("fit", check=False), loading="Python"),
        "attnfield validate": _case(_command("validate"), af.validate, "torch"),
        "attnfield simulate": _case(
            _command("simulate", SPEC, out=out), partial(af.simulate, SPEC), "torch"
        ),
        "attnfield training": _case(_command("training", out=out), af.training, "torch"),
    }


def default_run_case(given):
    tokens, run = defaults.ANALYSIS_TOKENS, _command("analyze", out=given.folder)
    return {"make run": Case(f"forward, {tokens:,} tokens", run, given.forward, tokens / SAMPLE)}
