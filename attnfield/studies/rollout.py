"""Score the open-loop rollouts and their controls against centroids of held-out text."""

import logging
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from attnfield.corpus import overlap, sketch
from attnfield.fields.binding import IN_SAMPLE, BoundField, FieldLike, ModelOptions, bind
from attnfield.inputs.tokenised import TokenisedCorpus, checked, tokenise_for
from attnfield.result import Result, interval_columns
from attnfield.runtime.entry import entry_point
from attnfield.theory.analysis import closure as closure_theory
from attnfield.theory.analysis.drawn_windows import Law
from attnfield.theory.analysis.rollout import (
    Kernel,
    centroid_rollout,
    ensemble_rollout,
    rollout_depth,
)
from attnfield.theory.analysis.sampling_noise import CentroidScores, centroid_scores, measure_groups
from attnfield.theory.core.documents import DocumentWindows
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
from attnfield.theory.core.type_table import count_tokens
from attnfield.theory.core.windows import Windows
lazy from attnfield.figures.rollout import plot_ladder, plot_rollout

LEAST_COUNT = 10
CONTROLS: tuple[Kernel, ...] = ("uniform", "cooccurrence", "permuted")
RUNGS: tuple[Law, ...] = ("independent", "markov", "closure")


@entry_point
@dataclass(repr=False)
class Rollout(Result):
    """Rows: predictor, layer (blocks applied), cosine, corrected_cosine and relative_error, each
    with a 95% interval. The corrected cosine is the one that endless scored text would give."""

    tokens: list[str]
    """The scored types, most frequent first."""
    centroids: dict[str, Tensor]
    """[blocks, types, w] for "measured", "centroid", "ensemble" and, if it ran, "closure"."""

    def plot(self, ax: Axes | None = None, metric: str = "cosine") -> Axes:
        """One line for each predictor, by layer.

        Args:
            ax: where to draw. By default, a new figure.
            metric: cosine, corrected_cosine or relative_error.
        """
        return plot_rollout(self.to_frame(), ax, metric)

    def plot_ladder(self, ax: Axes | None = None) -> Axes:
        """The mean error of each predictor, in order of how much of a context it has.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_ladder(self.to_frame(), ax)

    def geometry(self, layer: int | None = None, top: int = 30) -> pd.DataFrame:
        """Frequent words after `layer` blocks, centred, on the measured principal axes.

        Args:
            layer: from 1. By default, the middle one.
            top: how many words.
        """
        depth = len(self.centroids["measured"])
        layer = (depth + 1) // 2 if layer is None else layer
        if not 1 <= layer <= depth:
            raise AttnfieldError(f"layer must be between 1 and {depth}, not {layer}")
        # Punctuation and bytes lie far from words, and would take both axes for themselves.
        shown = sorted(
            range(len(self.tokens)), key=lambda row: not self.tokens[row].strip().isalpha()
        )[:top]
        points = {name: table[layer - 1, shown].double() for name, table in self.centroids.items()}
        points = {name: table - table.mean(0) for name, table in points.items()}
        axes = torch.linalg.svd(points["measured"], full_matrices=False).Vh[:2]
        return pd.DataFrame(
            {"token": self.tokens[row], "source": name, "layer": layer, "x": x, "y": y}
            for name, table in points.items()
            for row, (x, y) in zip(shown, (table @ axes.T).tolist(), strict=True)
        )


@entry_point
def rollout(
    field: FieldLike | BoundField,
    corpus: Any,
    *,
    contexts: Any = None,
    context: int | None = None,
    max_tokens: int | None = None,
    controls: bool = True,
    closure: bool = True,
    ladder: bool = False,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Rollout:
    """Predict each frequent type's mean representation after every block, and score it on `corpus`.

    The centroid rollout and the closure read the field and the weights alone. The ensemble also
    runs on real token ids.

    Args:
        field: a `Field`, or its file.
        corpus: text that the field was not fitted to.
        contexts: text for the ensemble. Without it, `corpus` is split in two by document.
        context: the length of the two texts' windows. By default, the field's.
        max_tokens: the most tokens in each of the two texts.
        controls: whether to score the uniform, co-occurrence and permuted kernels.
        closure: whether to score the closure. If the field is too old for it,
            `meta["closure_left_out"]` says so.
        ladder: whether to score the closure on `independent` tokens too, and on the `markov` chain
            without its repetition. Each costs as much as the closure.
        seed: fixes the split, the permuted kernel and the closure's draw.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> result = af.rollout(field, held_out, max_tokens=2000, closure=False)
        >>> cosine = result.to_frame().groupby("predictor").cosine.mean()
        >>> bool(cosine["ensemble"] > cosine["uniform"])
        True
    """
    corpus, contexts = checked(corpus), None if contexts is None else checked(contexts)
    bound = bind(field, **options)
    depth = rollout_depth(bound.field.mean_field)
    context_text, scored_text = _texts(bound, corpus, contexts, context, max_tokens, seed)
    scored, context_windows = scored_text.windows(), context_text.windows()
    shared = overlap(sketch(context_windows), scored)
    if shared > IN_SAMPLE:
        logging.getLogger("attnfield").warning(
            f"{shared:.0%} of the scored text is in the contexts too: the ensemble is in-sample"
        )
    rows = _scored_rows(bound, scored, context_windows)
    meta = bound.meta(scored)
    meta |= {**scored_text.meta, "types": len(rows), "contexts_overlap": shared}
    meta |= {"context_tokens": context_text.tokens, "seed": seed}
    meta["in_sample"] |= shared > IN_SAMPLE

    laws = RUNGS if ladder else RUNGS[-1:] if closure else ()
    if laws and bound.field.mean_field.chain is None:
        laws, meta["closure_left_out"] = (), closure_theory.NO_CHAIN
        logging.getLogger("attnfield").warning(f"no closure: {closure_theory.NO_CHAIN}")
    # More drawn tokens add little once they outnumber those that the chain was fitted to.
    drawn = min(closure_theory.TOKENS, 2 * bound.field.meta["tokens"])

    model, mean_field = bound.model, bound.mean_field
    groups = measure_groups(
        model, mean_field, DocumentWindows(scored, scored_text.documents()), rows
    )
    kernels: tuple[Kernel, ...] = ("centroid", *(CONTROLS if controls else ()))
    by_kernel = {
        kernel: centroid_rollout(model, mean_field, kernel, seed)
        for kernel in track(kernels, "Centroid rollouts")
    }
    predictions: dict[Any, Tensor] = {
        "centroid": by_kernel.pop("centroid"),
        **{n: closure_theory.closure_rollout(model, mean_field, n, drawn, seed) for n in laws},
        "ensemble": ensemble_rollout(model, mean_field, context_windows),
        "remeasured": mean_field.centroids[:depth],
        **by_kernel,
    }
    predicted = {str(name): table.cpu()[:, rows] for name, table in predictions.items()}
    table = [
        {"predictor": name, "layer": layer + 1, **_columns(scores, layer)}
        for name, scores in centroid_scores(predicted, groups).items()
        for layer in range(depth)
    ]
    kept = {"measured": groups.pooled()}
    kept |= {n: predicted[n] for n in ("centroid", "closure", "ensemble") if n in predicted}
    return Rollout(meta, table, bound.labels(mean_field.types.ids.cpu()[rows].tolist()), kept)


def _texts(
    bound: BoundField,
    corpus: Any,
    contexts: Any,
    context: int | None,
    max_tokens: int | None,
    seed: int,
) -> tuple[TokenisedCorpus, TokenisedCorpus]:
    if contexts is not None:
        return tokenise_for(bound, contexts, max_tokens, seed, context), tokenise_for(
            bound, corpus, max_tokens, seed, context
        )
    text = tokenise_for(bound, corpus, max_tokens and 2 * max_tokens, seed, context)
    return text.halves(2, "a rollout", seed)


def _scored_rows(bound: BoundField, scored: Windows, contexts: Windows) -> Tensor:
    """Tracked types seen often enough when fitting and scoring, and at all in the contexts."""
    types = bound.field.mean_field.types
    ids, vocabulary = types.ids[: types.tracked].cpu(), len(types.classes)
    usable = (types.counts[: types.tracked].cpu() >= LEAST_COUNT) & (ids < vocabulary - 1)
    for windows, least in ((scored, LEAST_COUNT), (contexts, 1)):
        usable &= count_tokens(windows, vocabulary, types.has_start)[ids] >= least
    if usable.sum() < 3:
        raise AttnfieldError(
            f"the text is too short: only {int(usable.sum())} types occur {LEAST_COUNT} times "
            "both in it and in the fitted text, and scores need 3"
        )
    return usable.nonzero()[:, 0]


def _columns(scores: CentroidScores, layer: int) -> dict[str, float]:
    by_score = (interval_columns(*named, layer) for named in scores._asdict().items())
    return {key: value for columns in by_score for key, value in columns.items()}
