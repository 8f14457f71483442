"""What a compact field saves and costs: python -m benchmarks.compact FIELD HELD_OUT_CORPUS"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attnfield as af
from benchmarks import circuit_tasks
from benchmarks.timing import processor_seconds

TOKENS = 6000
QUICK_SECONDS, QUICK_TURNS = 2, 5
"""A study as quick as this is run so often, and its least time counts."""


def studies(field: af.Field, corpus: str) -> dict[str, Callable[[af.Field], Any]]:
    rows = circuit_tasks.prompts("ioi", 0, 24, field.tokenizer.source)
    pairs = [(word.lower(), word) for word in circuit_tasks.WORDS[:24]]
    on_text = {"corpus": corpus, "max_tokens": TOKENS}
    return {
        "induction": partial(af.deviation, probe="induction"),
        "losses": partial(af.substitution_losses, modes=["pattern", "context"], **on_text),
        "rollout": partial(af.rollout, controls=False, **on_text),
        "calibrate": partial(af.calibrate, **on_text),
        "sentence": lambda field: af.deviation(field, rows[0]["text"]),
        "deviation_vectors": lambda field: af.deviation_vectors(field, rows, positions=-1),
        "attribute": lambda field: af.attribute(field, rows, reference="context"),
        "reliance": partial(af.reliance, levels=[0, 1], count=4),
        "function_vector": partial(af.function_vector, task=pairs, methods=["deviation"], count=8),
        "heads": af.Field.heads,
        "spectrum": lambda field: field.spectrum(0, 0),
        "compare": lambda field: af.compare(field, *field.files),
    }


def timed(study: Callable[[af.Field], Any], loads: list[Callable[[], af.Field]]) -> tuple:
    """The results and the seconds, which include opening the file and reading its tensors."""
    results, seconds = [None] * len(loads), [float("inf")] * len(loads)

    def run(side: int) -> None:
        results[side] = study(loads[side]())

    for _ in range(QUICK_TURNS):
        seconds = [min(s, processor_seconds(partial(run, n))) for n, s in enumerate(seconds)]
        if seconds[0] > QUICK_SECONDS:
            break
    return results, seconds


def main(path: str, corpus: str) -> None:
    field, found = af.load(path), {}
    # Loads the model and the compiled loops, and brings the file into the page cache.
    af.deviation(field, "A sentence.")
    with tempfile.TemporaryDirectory() as folder:
        files = Path(path), Path(folder, "compact.field")
        seconds = processor_seconds(lambda: af.load(path).compact().save(files[1]))
        sizes = " -> ".join(f"{file.stat().st_size / 1e6:,.1f}" for file in files)
        print(f"{sizes} MB in {seconds:.0f} s", flush=True)
        loads = [partial(af.load, file, model=field.source) for file in files]
        for name, study in studies(field, corpus).items():
            results, (whole, compact) = timed(study, loads)
            found[name] = [result.to_frame() for result in results]
            print(f"{name}: {whole:.2f} s, compact {compact / whole:.2f}×", flush=True)
    for frame in found["induction"]:
        print(
            "Top heads:", *(f"{r.layer}.{r.head}" for r in frame.nlargest(5, "score").itertuples())
        )
    ratios = found["induction"][1].score / found["induction"][0].score
    print(f"Scores change by a factor of {ratios.min():.2f} to {ratios.max():.2f}")
    whole, compact = (frame.set_index("mode").loss for frame in found["losses"])
    print("Rise in loss:", (compact - whole).round(4).to_dict())
    whole, compact = (f.set_index(["predictor", "layer"]).cosine for f in found["rollout"])
    print("Most cosine lost:", (whole - compact).groupby("predictor").max().round(4).to_dict())


if __name__ == "__main__":
    main(*sys.argv[1:])
