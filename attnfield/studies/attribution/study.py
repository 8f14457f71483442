"""Each head's signed effect on a metric, from one forward and one backward pass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.figures.token_view import StudyView
from attnfield.inputs.heads import Choice
from attnfield.inputs.places import Positions, as_places
from attnfield.inputs.prompts import checked_prompts, prompts_meta, read_examples
from attnfield.inputs.readout import Metric, Readout, require_metric
from attnfield.result import interval_columns
from attnfield.runtime.entry import entry_point
from attnfield.studies.attribution import tables
from attnfield.studies.attribution.curves import Curves, substitution_curves
from attnfield.studies.attribution.effects import EffectPass, PromptMeans
from attnfield.studies.attribution.view import effects_view
from attnfield.studies.substitution.trials import mean_columns, on_prompts
from attnfield.studies.token_views import Viewable
from attnfield.theory.analysis.scores import ScoreSums
from attnfield.theory.analysis.substitution import Mode
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
lazy from attnfield.figures.deviation import plot_head_map


@entry_point
@dataclass(repr=False)
class Attribution(Viewable):
    """Rows: layer, head, effect with its 95% interval over prompts, its routing and values terms,
    score, and merit, by whose size heads are ranked. With `exact`, also exact_effect.

    A positive effect means that the metric falls when the head is replaced.
    """

    run: EffectPass
    totals: PromptMeans
    places: dict[str, PromptMeans] = field(default_factory=dict)

    def plot(self, ax: Axes | None = None, value: str = "effect") -> Axes:
        """A map of one column by layer and head.

        Args:
            ax: where to draw. By default, a new figure.
            value: the column to show.
        """
        return plot_head_map(self.to_frame(), ax, value)

    def top(self, count: int = 10) -> list[dict[str, Any]]:
        """The rows of the largest merit, whatever its sign. They serve as `heads=`.

        Args:
            count: how many.
        """
        return sorted(self.rows, key=lambda row: -abs(row["merit"]))[:count]

    def by_place(self) -> pd.DataFrame:
        """Each head's effect by the place at which it acts. The rest of the text is "other"."""
        return tables.by_place(self._layers, self.places)

    def by_term(self) -> pd.DataFrame:
        """Each head's effect through unusual routing, and through contextualised values."""
        return tables.by_term(self._layers, self.totals)

    def by_key(self) -> pd.DataFrame:
        """Each head's effect by the token that it reads, and that token's place.

        The first call runs the model again.
        """
        return self._keys.copy()

    def by_token(self, prompt: int = 0) -> pd.DataFrame:
        """Each head's effect at each position of one prompt.

        Args:
            prompt: its index.
        """
        count = len(self.run.readout.examples)
        return tables.by_token(
            self._checked_run(), limits.counted("prompt", prompt, count - 1, -count)
        )

    def view(self, prompt: int = 0) -> StudyView:
        return effects_view(self, self.run, prompt)

    def curves(
        self,
        prompts: Any = None,
        *,
        counts: Sequence[int] | None = None,
        mode: Mode | None = None,
        draws: int = 3,
        seed: int = 0,
    ) -> Curves:
        """The metric as the top heads are replaced, and as all others are, against random heads.

        Args:
            prompts: other prompts to test on. By default those that ranked the heads.
            counts: the numbers of heads, by default the powers of two.
            mode: how heads are replaced, by default by the reference.
            draws: random orders of the heads, which are averaged.
            seed: draws them.
        """
        run = self._checked_run()
        readout, bound = run.readout, run.readout.bound
        if prompts is not None:
            readout = Readout(bound, read_examples(bound, prompts), readout.metric)
        ranked = [(row["layer"], row["head"]) for row in self.top(len(self.rows))]
        return substitution_curves(
            readout, ranked, counts, mode or run.reference, run.places, draws, seed
        )

    @cached_property
    def _keys(self) -> pd.DataFrame:
        return tables.by_key(self._checked_run())

    @property
    def _layers(self) -> list[int]:
        return list(self.run.readout.bound.field.mean_field.layers)

    def _checked_run(self) -> EffectPass:
        self.run.readout.bound.source.require_unchanged()
        return self.run


@entry_point
def attribute(
    field: FieldLike | BoundField,
    prompts: Any,
    *,
    metric: Metric = None,
    reference: str | None = None,
    positions: Positions = None,
    exact: int = 0,
    **options: Unpack[ModelOptions],
) -> Attribution:
    """Estimate what a metric loses when each head is replaced: Σ_i ∂metric/∂o_i · δ_i.

    Args:
        field: a field or its path.
        prompts: whatever `Prompts` takes, windows of ids, or a tokenizer's output.
        metric: "logit-difference", "probability-difference", "log-probability" or "top-token". By
            default it follows from the prompts' answers. Or a function from the logits [B, V] at
            the prompts' ends to a tensor [B]. If it has a second parameter, that gets their rows.
        reference: what replaces a head's output: its mean field ("context"), its output on each
            prompt's "contrast", its "mean" over text, or "zero". By default the contrasts, if
            the prompts have them, and otherwise the mean field.
        positions: where heads are replaced, by default everywhere. Each is an index, the name of
            a place, or a piece of the text.
        exact: how many top heads are also really replaced, one at a time, for `exact_effect`.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> found = af.attribute(field, prompts, exact=1)
        >>> best = found.top(1)[0]
        >>> best["effect"] * best["exact_effect"] > 0  # replacing it confirms the sign
        True
    """
    require_metric(metric)
    if reference not in (None, *defaults.REFERENCES):
        choices = ", ".join(defaults.REFERENCES)
        raise AttnfieldError(f"--reference is one of {choices}, not {reference!r}")
    limits.counted("--exact", exact, limits.INDICES, least=0)
    places, prompts = as_places(positions), checked_prompts(prompts)
    bound = bind(field, **options)
    examples = read_examples(bound, prompts)
    if reference is None:
        reference = "contrast" if any(one.contrast is not None for one in examples) else "context"
    readout = Readout(bound, examples, metric)
    readout.require_places(places)
    if reference == "contrast":
        readout.require_contrasts()
    result = _estimate(EffectPass(readout, reference, places))  # type: ignore[arg-type]
    if exact:
        _add_exact_effects(result, exact)
    return result


def _estimate(run: EffectPass) -> Attribution:
    bound, examples = run.readout.bound, run.readout.examples
    new_means = partial(PromptMeans, len(examples))
    metric, totals, merits = (new_means() for _ in range(3))
    places: dict[str, PromptMeans] = defaultdict(new_means)
    scores = ScoreSums(bound.mean_field, len(examples))
    for batch in run.batches():
        indices = batch.questions.indices
        metric.add(indices, batch.metric)
        merits.add(indices, batch.merits)
        tokens = batch.questions.tokens[batch.questions.first_rows]
        scores.add(indices, tokens, batch.scored, batch.energies)
        for name, effects in tables.place_sums(batch):
            totals.add(indices, effects)
            places[name].add(indices, effects)
    columns = tables.effect_columns(totals.interval())
    columns["score"] = scores.scores.numpy()
    columns["merit"] = np.copysign(merits.interval().value, columns["effect"])
    layers = list(bound.mean_field.layers)
    rows = [
        {"layer": layers[row], "head": head, **{k: float(v[row, head]) for k, v in columns.items()}}
        for row, head in np.ndindex(columns["merit"].shape)
    ]
    meta = {**prompts_meta(bound, examples), "metric": run.readout.name, "reference": run.reference}
    meta |= interval_columns("intact_metric", metric.interval())
    return Attribution(meta, rows, run, totals, dict(places))


def _add_exact_effects(result: Attribution, count: int) -> None:
    run, top = result.run, result.top(count)
    trials = [[Choice(run.reference, {row["layer"]: [row["head"]]}, run.places)] for row in top]
    metric = on_prompts(run.readout, trials)[0]
    found = mean_columns({"exact_effect": metric[0] - metric[1:]})
    for row in result.rows:
        row |= dict.fromkeys(found[0])
    for row, columns in zip(top, found, strict=True):
        row |= columns
    pairs = np.array([(row["effect"], row["exact_effect"]) for row in top])
    varies = len(top) > 2 and pairs.std(0).all()
    result.meta["exact_correlation"] = float(np.corrcoef(pairs.T)[0, 1]) if varies else None
