"""Where the centroid rollout's error comes from."""

from dataclasses import dataclass
from typing import Any

import torch
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.inputs.tokenised import checked, start_token_of, tokenise
from attnfield.models.source import Device, DType, open_model
from attnfield.result import Result, interval_columns
from attnfield.runtime.entry import entry_point
from attnfield.runtime.supervisor import MachineSupervisor
from attnfield.studies.rollout import LEAST_COUNT
from attnfield.theory.analysis.error_budget import budget_terms
from attnfield.theory.analysis.metrics import mean_interval
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.type_table import count_tokens
from attnfield.theory.fitting.estimator import estimate
from attnfield.theory.fitting.settings import Settings
lazy from attnfield.figures.rollout import plot_error_budget


@dataclass(repr=False)
class ErrorBudget(Result):
    """Rows: layer, term, size (the mean of ‖term‖ / ‖μ‖) and share (⟨term, error⟩ / ‖error‖²)."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each term by layer.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_error_budget(self.to_frame(), ax)


@entry_point
def error_budget(
    model: Any,
    corpus: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    context: int | None = None,
    max_tokens: int | None = defaults.ERROR_BUDGET_TOKENS,
    classes: int | None = None,
    device: Device = None,
    dtype: DType = None,
    seed: int = 0,
) -> ErrorBudget:
    """Split each layer's error into covariance, Jensen gap, class pooling and error carried in.

    This is an identity on one text and not a score, so it fits its own kernel on `corpus`.
    Intervals are over the choice of types.

    Args:
        model: a Hub name, a folder or a model in memory.
        corpus: as for `fit`. By default, State of the Union addresses.
        tokenizer: if not the model's own.
        revision: a branch, tag or commit on the Hub.
        context: the windows' length, with the start token.
        max_tokens: the most to read.
        classes: how many. By default, by the corpus's size.
        device: by default, CUDA if present.
        dtype: by default, float32.
        seed: fixes the sample of text and the classes.

    Examples:
        >>> budget = af.error_budget("EleutherAI/pythia-14m", fitted, max_tokens=2000).to_frame()
        >>> budget.query("layer == 6").share.sum().round(6).item()
        1.0
    """
    corpus = checked(corpus)
    source = open_model(model, tokenizer, revision, device, dtype, start_token_of(corpus))
    text = tokenise(corpus, source, context, max_tokens, seed)
    windows = text.windows()
    source.require_followed(text.context)
    # The context kernel plays no part, and pair-mean is the one that costs nothing.
    settings = Settings(classes, context_kernel="pair-mean", seed=seed, all_centroids=True)
    runner = source.model
    counts = count_tokens(windows, runner.architecture.vocabulary, text.start_token is not None)
    if counts.max() < LEAST_COUNT:
        raise AttnfieldError(f"the text is too short: no type occurs {LEAST_COUNT} times")
    field = estimate(runner, windows, None, settings, MachineSupervisor(runner, settings))
    types = field.types
    usable = types.counts[: types.tracked].cpu() >= LEAST_COUNT
    usable[: int(types.has_start)] = False

    norms = field.centroids[:, : types.tracked].cpu()[:, usable].double().norm(dim=-1, keepdim=True)
    terms = {
        name: term.cpu()[:, usable] / norms
        for name, term in budget_terms(source.model, field, windows).items()
    }
    error = torch.stack(list(terms.values())).sum(0)
    sizes = {name: mean_interval(term.norm(dim=-1).numpy()) for name, term in terms.items()}
    shares = {
        name: ratio((term * error).sum((1, 2)), error.square().sum((1, 2)))
        for name, term in terms.items()
    }
    rows = [
        {
            "layer": layer + 1,
            "term": name,
            **interval_columns("size", sizes[name], layer),
            "share": float(shares[name][layer]),
        }
        for layer in range(len(error))
        for name in terms
    ]
    fresh = {name: size.value.mean() for name, size in sizes.items() if name != "carried"}
    meta = {
        "model": source.identity()["model"],
        **text.meta,
        "tokens": text.tokens,
        "types": int(usable.sum()),
        "largest_new_error": max(fresh, key=fresh.__getitem__),
        "seed": seed,
    }
    return ErrorBudget(meta, rows)
