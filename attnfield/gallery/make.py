"""Make the manual's figures from nothing."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnfield import defaults
from attnfield.corpus import Corpus, read_pairs
from attnfield.figures import sheets
from attnfield.gallery.results import GalleryResults
from attnfield.runtime.atomic import require_writable
from attnfield.runtime.entry import entry_point
from attnfield.runtime.names import distinct_names
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track

MODELS = (defaults.MODEL, "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M")

FIGURES: dict[str, Callable[[GalleryResults], sheets.Sheet]] = {
    "theory": lambda results: sheets.theory(results.theory()),
    "particles": lambda results: sheets.particles(results.particles()),
    "rollout": lambda results: sheets.rollout(
        {
            name: results.rollout(model)["scores"]
            for name, model in distinct_names(results.models).items()
        }
    ),
    "ladder": lambda results: sheets.ladder(Path(results.models[0]).name, results.ladder()),
    "geometry": lambda results: sheets.geometry(
        results.rollout(results.models[0]) | results.error_budget()
    ),
    "kernel": lambda results: sheets.kernel(results.kernel()),
    "deviation": lambda results: sheets.deviation(results.deviation()),
    "interventions": lambda results: sheets.interventions(results.interventions()),
    "circuit": lambda results: sheets.circuit(results.circuit()),
    "training": lambda results: sheets.training(results.training()),
}


@entry_point
def make_figures(
    out: str | os.PathLike[str],
    *,
    only: Sequence[str] | None = None,
    corpus: Any = None,
    models: Sequence[str] | None = None,
    tasks: Mapping[str, Any] | None = None,
    context: int | None = None,
    max_tokens: int | None = defaults.ANALYSIS_TOKENS,
    device: Any = None,
    dtype: Any = None,
    seed: int = 0,
) -> list[dict[str, str]]:
    """Write each figure in `out` as PDF, PNG and CSV, and list the files.

    Each model is fitted once, and its held-out text measured once, for all the figures.
    docs/performance.md gives the running time.

    Args:
        out: a folder. Results are kept in its `cache` under a hash of their models, text and
            settings, so drawing again computes nothing.
        only: the names of some figures, by default all.
        corpus: a path, a `Corpus` or strings, split into a fitted and a held-out text.
        models: the rollout figure has all of them, and the others use the first.
        tasks: input and output pairs, by name. By default, capitalising frequent words.
        context: the length of a window, with its start token.
        max_tokens: the most tokens in each of the two texts.
        device: where the models run. By default CUDA, if it is present.
        dtype: of the models' weights.
        seed: fixes the splits and the probes.

    Examples:
        >>> model = "EleutherAI/pythia-14m"
        >>> (files,) = af.make_figures("out", only=["kernel"], models=[model], max_tokens=4000)
        >>> files["png"]
        'out/kernel.png'
    """
    names = [only] if isinstance(only, str) else list(dict.fromkeys(only or FIGURES))
    if unknown := [name for name in names if name not in FIGURES]:
        raise AttnfieldError(f"there is no figure {unknown[0]!r}: choose from {', '.join(FIGURES)}")
    pairs = {name: read_pairs(task) for name, task in (tasks or {}).items()}
    text = Corpus.of(list(corpus) if isinstance(corpus, Iterator) else corpus).checked()
    results = GalleryResults(
        Path(out, "cache"),
        text,
        list(map(str, models or MODELS)),
        pairs,
        context,
        max_tokens,
        device,
        dtype,
        seed,
        with_ladder="ladder" in names,
    )
    files = {
        name: {kind: Path(out, f"{name}.{kind}") for kind in ("pdf", "png", "csv")}
        for name in names
    }
    for path in (*kinds.values() for kinds in files.values()):
        require_writable(path, overwrite=True, inputs=[text, *pairs.values()])
    for name in track(names, "Figures"):
        sheets.save_sheet(FIGURES[name](results), Path(out, name))
    return [
        {"figure": name, **{kind: str(path) for kind, path in files[name].items()}}
        for name in names
    ]
