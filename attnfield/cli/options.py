"""The options that commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from attnfield import defaults
from attnfield.theory.core import limits
lazy from attnfield.corpus import Corpus, read_pairs
lazy from attnfield.fields.header import info

CORPUS_HELP = "Files, folders or hf://NAME data sets."
Corpora = Annotated[list[str], Argument(metavar="CORPUS...", help=CORPUS_HELP)]
OptionalCorpora = Annotated[
    list[str] | None,
    Argument(
        metavar="[CORPUS...]", help=f"{CORPUS_HELP} By default, State of the Union addresses."
    ),
]
TextField = Annotated[
    str | None, Option(help="The field or column to read, such as body, messages or doc.text.")
]
Encoding = Annotated[str, Option(help="The encoding of text files.")]
Context = Annotated[
    int | None,
    Option(
        min=2,
        max=limits.CONTEXT,
        help=f"Window length with its start token. [default: {defaults.CONTEXT}, or the field's]",
    ),
]
MaxTokens = Annotated[
    int | None, Option(min=1, max=limits.TOKENS, help="Read no more tokens than this.")
]

FieldPath = Annotated[
    Path, Argument(metavar="FIELD", help="A file written by fit, or hf://OWNER/REPO/FILE.")
]
ModelName = Annotated[str, Option("--model", help="A Hub name or a folder.")]
OtherModel = Annotated[str | None, Option("--model", help="Use this model, not the field's own.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
OtherWeights = Annotated[
    bool, Option("--allow-other-weights", help="Compare other weights with this field.")
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        "--device-map",
        help="cpu, cuda, cuda:N, or auto to spread a model over GPUs, the CPU and the disk. "
        "[default: CUDA if present]",
    ),
]
DType = Annotated[
    str | None, Option(help="float32, bfloat16, float16 or float64. [default: float32]")
]
Classes = Annotated[
    int | None,
    Option(min=1, max=limits.CLASSES, help="[default: by corpus size and --table-budget]"),
]

TASK_HELP = "Input and output pairs: JSON, JSON Lines or CSV."
Task = Annotated[Path | None, Option(help=TASK_HELP)]
Shots = Annotated[int, Option(min=0, max=limits.SHOTS, help="Examples in a few-shot prompt.")]
Count = Annotated[int, Option(min=1, max=limits.PROMPTS, help="The number of prompts.")]
Seed = Annotated[int, Option(min=0, max=limits.SEED, help="Fixes every random choice.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object with meta and rows.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing field.")]
Top = Annotated[int, Option(min=1, help="Rows to print. --json gives all.")]
PerText = Annotated[
    int | None,
    Option(
        "--max-tokens", min=1, max=limits.TOKENS, help="Tokens in each of the two texts, at most."
    ),
]
OutFolder = Annotated[Path, Option("--out", help="The folder to write in.")]


def open_corpus(paths: list[str] | None, text_field: str | None, encoding: str) -> Corpus:
    """Done before torch is imported, so that a wrong path or field is reported at once."""
    return Corpus.from_paths(paths or [], text_field=text_field, encoding=encoding).checked()


def read_task(path: Path | None, encoding: str) -> list[tuple[str, str]] | None:
    return None if path is None else read_pairs(path, encoding=encoding)


def model_options(
    field: Path,
    model: str | None,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    other: bool,
) -> dict[str, Any]:
    """The keywords that pair `field` with a model. The file is checked before slow imports."""
    info(field)
    return {
        "model": model,
        "revision": revision,
        "device": device,
        "dtype": dtype,
        "allow_other_weights": other,
    }


def one_head(text: str, parameter: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", text)):
        raise BadParameter("name one head, such as 5.1", param_hint=parameter)
    return int(found[1]), int(found[2])


def integers(text: str | None, option: str) -> list[int] | None:
    """Such as "0-3,7" or "-1"."""
    if text is None:
        return None
    spans = [_span(item, option) for item in text.split(",")]
    if sum(span.stop - span.start for span in spans) > limits.INDICES:
        raise BadParameter(
            f"it lists more numbers than the limit of {limits.INDICES:,}", param_hint=option
        )
    return [*span for span in spans]


def _span(item: str, option: str) -> range:
    if not (found := re.fullmatch(r"\s*([-+]?\d{1,18})\s*(?:-\s*(-?\d{1,18})\s*)?", item)):
        raise BadParameter(
            f"{item[:40]!r} is not a number or a range, as in 0-3,7", param_hint=option
        )
    first, last = int(found[1]), int(found[2] or found[1])
    if last < first:
        raise BadParameter(f"the range {item.strip()} runs backwards", param_hint=option)
    return range(first, last + 1)
