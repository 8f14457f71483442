"""The suite's Python calls, each beside its floor."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import attnfield as af
from attnfield.theory.analysis import closure, rollout
from benchmarks import floors
from benchmarks.workload import SAMPLE

PLAIN = "plain forward"


class Case(NamedTuple):
    against: str
    work: Callable[[], object]
    floor: Callable[[], object]
    scale: float = 1
    """The whole floor over the sample of it that `floor` runs."""


def call_cases(given):
    return _fits(given) | _on_text(given) | _on_prompts(given) | _without_model(given)


def _against_forward(given, work, tokens, against=PLAIN):
    return Case(against, work, given.forward, tokens / SAMPLE)


def _fits(given):
    source, tokens = given.source, given.windows.size
    loaded = source.weights, source.tokenizer.source
    fit = partial(af.fit, loaded, given.corpus, max_tokens=given.tokens)
    long = partial(floors.forward, source.decoder, given.read(1024)[: SAMPLE // 1024])
    cases = {
        "fit": _against_forward(given, fit, tokens),
        "fit, windows of 1,024": Case(PLAIN, partial(fit, context=1024), long, tokens / SAMPLE),
        "calibrate": _against_forward(
            given, partial(af.calibrate, given.bound, given.held_out), tokens
        ),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        cases["fit, bfloat16"] = Case("our float32", partial(fit, dtype="bfloat16"), fit)
    return cases


def _on_text(given):
    bound, windows, weights = given.bound, given.windows, given.source.weights
    decoder, field, against = bound.decoder, bound.mean_field, partial(_against_forward, given)
    layers, drawn = decoder.architecture.layers, min(closure.TOKENS, 2 * given.tokens)
    tenth, swept = windows[: max(1, len(windows) // 10)], (0, layers // 2, layers - 1)
    quarter = torch.tensor(windows[: len(windows) // 4])

    def stock():
        with torch.no_grad():
            for batch in quarter.split(2):
                weights.base_model(batch, use_cache=False)

    def substituted():
        with af.substitute(weights, bound.field):
            stock()

    def sweep():
        heads = [(layer, 0) for layer in swept]
        af.head_sweep(bound, tenth, heads=heads, max_tokens=None, modes=["context"])

    def sweep_floor():
        for first in (0, *swept):
            floors.forward(decoder, tenth, first=first, loss=True)

    return {
        "centroid rollout": against(
            partial(rollout.centroid_rollout, decoder, field),
            field.types.seen,
            "forward, a token a type",
        ),
        "ensemble rollout": against(
            partial(rollout.ensemble_rollout, decoder, field, windows), windows.size
        ),
        "closure rollout": against(
            partial(closure.closure_rollout, decoder, field, "closure", drawn),
            drawn,
            "forward, the tokens drawn",
        ),
        "deviation on text": against(partial(af.deviation, bound, quarter), quarter.numel()),
        "substitution_losses on text": Case(
            "2 forwards with loss",
            partial(af.substitution_losses, bound, quarter, modes=["context"]),
            partial(given.forward, loss=True),
            2 * quarter.numel() / SAMPLE,
        ),
        "with substitute": Case("the same model, intact", substituted, stock),
        "head_sweep": Case("remaining blocks and loss", sweep, sweep_floor),
    }


def _on_prompts(given):
    def case(study, passes=1, against=PLAIN, **options):
        def work():
            study(given.bound, af.Prompts(given.prompts), **options)

        return _against_forward(given, work, passes * given.prompt_tokens, against)

    # A backward pass without the weights' gradients takes as many operations as a forward one.
    twice = 2, "2 plain forwards"
    return {
        "deviation on prompts": case(af.deviation),
        "deviation_vectors": case(af.deviation_vectors, positions=-1),
        "substitution_losses on prompts": case(af.substitution_losses, *twice, modes=["context"]),
        "attribute": case(af.attribute, *twice),
    }


def _without_model(given):
    """Each includes opening the file."""
    load, copy, classes = (
        given.load,
        given.folder / "copy",
        given.bound.mean_field.types.class_count,
    )
    matrix = torch.rand(classes, classes, dtype=torch.float64)

    def read_kernels():
        for layer in load().mean_field.layers.values():
            layer.corpus.table.sum(1)

    return {
        "compact": Case(
            "saving it whole",
            lambda: load().compact().save(copy, overwrite=True),
            lambda: load().save(copy, overwrite=True),
        ),
        "heads": Case("reading every K", lambda: load().heads(), read_kernels),
        "compare": Case(
            "reading every K twice", lambda: af.compare(load(), load()), read_kernels, 2
        ),
        "spectrum": Case(
            "LAPACK on a random matrix",
            lambda: load().spectrum(0, 0),
            lambda: (torch.linalg.eigvals(matrix), torch.linalg.svdvals(matrix)),
        ),
    }
