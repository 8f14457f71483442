"""An analysis's results in plain words. Every sentence is computed from the run.

Layers are counted from 0, as in a head's name. A rollout's `layer` counts the blocks applied.
"""

import pandas as pd

from attnfield.studies.deviation.study import Deviation
from attnfield.studies.rollout import CONTROLS, Rollout
from attnfield.validation.check import Check

PAPER_MIDDLE, PAPER_LAST = 0.90, 0.75
_STANDS_OUT = 5.0


def findings(check: Check, rollout: Rollout, induction: Deviation) -> list[str]:
    frame = rollout.to_frame()
    cosine = frame.pivot(index="layer", columns="predictor", values="cosine")
    error = frame.groupby("predictor").relative_error.mean()
    last = len(cosine)
    middle = (last + 1) // 2
    centroid = cosine.centroid
    # A control that diverged has no score, and counts as beaten.
    best_control = cosine[list(CONTROLS)].max(axis=1).fillna(-1)
    beaten = int((centroid > best_control).sum())
    text = "text that overlaps the fitted text" if rollout.meta["in_sample"] else "held-out text"
    return [
        f"Run from the input embeddings alone (the paper's centroid rollout), the kernels predict "
        f"the mean representations of {rollout.meta['types']} frequent tokens on {text} with "
        f"cosine {centroid[middle]:.2f} after layer {middle - 1} and {centroid[last]:.2f} after "
        f"layer {last - 1}, the last. " + against_the_paper(frame),
        f"It beats all three controls, which use wrong kernels on purpose, in {beaten} of {last} "
        f"layers; the best control ends at {best_control[last]:.2f}.",
        *_closure(cosine, error),
        f"Running real text with the expected attention (the ensemble rollout) gives a mean "
        f"relative error of {error.ensemble:.2f} against the centroid rollout's "
        f"{error.centroid:.2f}. Its last cosine is {cosine.ensemble[last]:.2f}, where measuring "
        f"again on the fitted text gives {cosine.remeasured[last]:.2f}.",
        _heads(induction),
        f"As a check, the same code measured a simulated head whose kernel is known exactly: its "
        f"worst entry was off by {abs(check.measured - check.predicted):.2g}, with "
        f"{check.tolerance:.2g} allowed.",
    ]


def against_the_paper(scores: pd.DataFrame) -> str:
    """Whether the centroid rollout reaches the paper's cosines, allowing for noise in both texts.

    It reaches them if the corrected cosines' intervals lie above. It falls short if one would still
    lie below with a perfect fit, whose noise costs at most what it costs the fitted text's own
    centroids. Otherwise there is too little text to tell.

    Args:
        scores: a rollout's table.
    """
    last = int(scores.layer.max())
    table, layers = scores.set_index(["predictor", "layer"]), [(last + 1) // 2, last]
    centroid, again = (table.loc[name].loc[layers] for name in ("centroid", "remeasured"))
    value, low, high = (centroid[f"corrected_cosine{end}"] for end in ("", "_low", "_high"))
    paper, named = [PAPER_MIDDLE, PAPER_LAST], f"{PAPER_MIDDLE:.2f} and {PAPER_LAST:.2f}"
    if (low >= paper).all():
        verdict = f"That reaches the paper's {named}."
    elif (high.clip(lower=0) < paper * again.corrected_cosine).any():
        verdict = f"That falls short of the paper's {named}, by more than noise can explain."
    else:
        verdict = (
            f"There is too little text to tell whether it reaches the paper's {named}: measuring "
            "again on the fitted text gives {:.2f} and {:.2f}.".format(*again.cosine)
        )
    if value.isna().any():
        return verdict
    corrected = " and ".join(map("{:.2f} ({:.2f} to {:.2f})".format, value, low, high, strict=True))
    return f"Corrected for the sampling noise of that text, they are {corrected}. {verdict}"


def _closure(cosine: pd.DataFrame, error: pd.Series) -> list[str]:
    if "closure" not in cosine:
        return []
    return [
        f"On tokens drawn at random from the fit's own statistics (the closure), and so with no "
        f"real text, the mean relative error is {error.closure:.2f} and the last cosine "
        f"{cosine.closure.iloc[-1]:.2f}."
    ]


def _heads(induction: Deviation) -> str:
    standing = sum(row["score"] >= _STANDS_OUT for row in induction.rows)
    top = ", ".join(f"{r['layer']}.{r['head']} ({r['score']:.1f}×)" for r in induction.top(8))
    return (
        f"On repeated random tokens, {standing} of {len(induction.rows)} heads deviate from their "
        f"mean field at least {_STANDS_OUT:.0f} times as much as on ordinary text. "
        f"The highest are {top}."
    )
