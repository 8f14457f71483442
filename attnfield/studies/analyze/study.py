"""The main job: check the estimator, fit, score the rollouts, rank the heads, write a report."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.fields.binding import bind
from attnfield.fields.field import Field
from attnfield.inputs.tokenised import checked, start_token_of, tokenise
from attnfield.models.source import Device, DType, open_model
from attnfield.result import Result
from attnfield.runtime.atomic import require_writable, write_text
from attnfield.runtime.entry import entry_point
from attnfield.studies.analyze.findings import findings
from attnfield.studies.deviation.study import Deviation, deviation
from attnfield.studies.fit import fit
from attnfield.studies.rollout import Rollout, rollout
from attnfield.theory.core.errors import AttnfieldError
from attnfield.validation import planted_kernel_check
lazy from attnfield.studies.analyze.report import report


@dataclass(repr=False)
class Analysis(Result):
    """Its rows are the rollout's. `meta` holds the findings and the top heads."""

    field: Field
    """The field that was fitted."""
    rollout: Rollout
    """Its rollouts, scored on the held-out text."""
    induction: Deviation
    """Its heads on the induction probe."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The rollouts' cosines by layer.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return self.rollout.plot(ax)

    def to_html(self) -> str:
        """The report: one page that works offline."""
        return report(self.meta["findings"], self.rollout, self.induction)


@entry_point
def analyze(
    corpus: Any = None,
    model: Any = defaults.MODEL,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    context: int | None = None,
    max_tokens: int | None = defaults.ANALYSIS_TOKENS,
    classes: int | None = None,
    device: Device = None,
    dtype: DType = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    field_path: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Analysis:
    """Fit on up to `max_tokens` of `corpus`, and score on as many from other documents.

    Args:
        corpus: a path, a `Corpus`, any iterable of strings, or token ids [windows, T]. By default,
            State of the Union addresses.
        model: a Hub name, a folder or a loaded model.
        tokenizer: by default the model's own.
        revision: a branch, tag or commit on the Hub.
        context: the length of a window, with its start token.
        max_tokens: the most tokens in each of the two texts.
        classes: their number. By default it follows the corpus.
        device: where the model runs. By default CUDA, if it is present.
        dtype: of the model's weights.
        seed: fixes the split and the probe.
        out: a folder to write report.html in.
        field_path: a file to save the field in.
        overwrite: whether to replace a file at `field_path`.

    Examples:
        >>> model = "EleutherAI/pythia-14m"
        >>> af.analyze(fitted, model, context=128, max_tokens=4000, out="out").meta["report"]
        'out/report.html'
    """
    corpus, report = checked(corpus), None if out is None else Path(out, "report.html")
    inputs = [corpus, model, tokenizer]
    if field_path is not None:
        require_writable(Path(field_path), overwrite, inputs=inputs)
    if report is not None:
        require_writable(report, overwrite=True, inputs=inputs)
        if field_path is not None and Path(field_path).resolve() == report.resolve():
            raise AttnfieldError(f"{report} is where the report goes: save the field elsewhere")
    source = open_model(model, tokenizer, revision, device, dtype, start_token_of(corpus))
    text = tokenise(corpus, source, context, max_tokens and 2 * max_tokens, seed)
    fitted, held_out = text.halves(4, "an analysis", seed)
    check = planted_kernel_check(seed)
    if not check.passed:
        raise AttnfieldError(f"the estimator failed on a planted model ({check}): run validate")

    field = fit(source, fitted, classes=classes, seed=seed, out=field_path, overwrite=overwrite)
    bound = bind(field)
    scores = rollout(bound, held_out, contexts=fitted, seed=seed)
    induction = deviation(bound, probe="induction", seed=seed)
    meta = {
        **scores.meta,
        "fitted_tokens": field.meta["tokens"],
        "findings": findings(check, scores, induction),
        "top_heads": induction.top(8),
        "report": report and str(report),
    }
    analysis = Analysis(meta, scores.rows, field, scores, induction)
    if report is not None:
        write_text(report, analysis.to_html())
    return analysis
