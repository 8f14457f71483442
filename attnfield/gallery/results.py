"""The numbers behind the figures. No weights are loaded unless the cache misses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import attnfield as af
from attnfield import defaults
from attnfield.corpus import Corpus
from attnfield.fields.binding import BoundField
from attnfield.gallery.circuit import circuit_tables
from attnfield.gallery.fitted_model import FittedModel
from attnfield.inputs.tokenised import tokenise
from attnfield.models.source import open_model
from attnfield.runtime.result_cache import cached
from attnfield.studies.rollout import RUNGS
from attnfield.theory.analysis.substitution import MODES
lazy from attnfield.simulator import particles
lazy from attnfield.validation import curves

type Tables = dict[str, pd.DataFrame]
_SUBSTITUTION_TOKENS, _TASK_WORDS = 16384, 600


@dataclass
class GalleryResults:
    cache: Path
    corpus: Corpus
    models: list[str]
    tasks: dict[str, list[tuple[str, str]]]
    context: int | None
    max_tokens: int | None
    device: Any
    dtype: Any
    seed: int
    with_ladder: bool
    """Whether the ladder is wanted too, so that the first model's rollouts run once for both."""

    def theory(self) -> Tables:
        def compute() -> Tables:
            fluctuation = curves.fluctuation(self.seed)
            return {
                "kernel": curves.kernel_entries(self.seed),
                "convergence": curves.convergence(self.seed),
                "fluctuation": fluctuation[fluctuation["query"] == 0],
                "induction": curves.planted_induction(self.seed),
            }

        return self._tables("theory", [], compute)

    def particles(self) -> Tables:
        def compute() -> Tables:
            times = np.linspace(0, 12, 121)
            paths = particles.trajectories(
                particles.uniform_starts(1, 24, 3, self.seed), 2.0, times
            )[0]
            step, particle = np.indices(paths.shape[:2]).reshape(2, -1)
            positions = dict(zip("xyz", paths.reshape(-1, 3).T, strict=True))
            phase = particles.phase_diagram(32, 256, np.linspace(0.25, 8, 32), 400, seed=self.seed)
            beta, depth = np.indices(phase.clustered.shape).reshape(2, -1)
            grid = {"beta": phase.beta[beta], "time": phase.times[depth]}
            return {
                "trajectories": pd.DataFrame(
                    {"particle": particle, "time": times[step], **positions}
                ),
                "phase": pd.DataFrame(
                    {**grid, "clustered": phase.clustered.ravel(), "boundary": phase.boundary[beta]}
                ),
            }

        return self._tables("particles", [], compute)

    def training(self) -> Tables:
        def compute() -> Tables:
            result = af.training(device=self.device, seed=self.seed)
            return {"training": result.to_frame().assign(onset=result.meta["induction_onset"])}

        return self._tables("training", [], compute)

    def rollout(self, name: str) -> Tables:
        model = self._first if name == self.models[0] else self._open(name)
        if self.with_ladder and name == self.models[0]:
            self.ladder()  # Which leaves this result in the cache.
        return self._tables("rollout", model.key, lambda: self._rollouts(model, ladder=False))

    def ladder(self) -> pd.DataFrame:
        """The first model's rollouts with two more rungs. The other rows serve `rollout` too."""
        model = self._first
        tables = self._tables("rungs", model.key, lambda: self._rollouts(model, ladder=True))
        scores = tables["scores"]
        usual = scores[~scores.predictor.isin(RUNGS[:-1])]
        self._tables("rollout", model.key, lambda: {**tables, "scores": usual})
        return scores

    def _rollouts(self, model: FittedModel, ladder: bool) -> Tables:
        result = af.rollout(
            model.bound, model.held_out, contexts=model.fitted, ladder=ladder, seed=self.seed
        )
        return {"scores": result.to_frame(), "geometry": result.geometry()}

    def error_budget(self) -> Tables:
        """An identity that needs a pass over all the text of its fit. So a small fit of its own
        costs less than the shared one would."""
        model = self._first

        def compute() -> Tables:
            text = model.part_of(model.fitted, defaults.ERROR_BUDGET_TOKENS)
            return {"budget": af.error_budget(model.source, text, seed=self.seed).to_frame()}

        return self._tables("budget", model.key, compute)

    def kernel(self) -> Tables:
        """The head that attends most to the previous token, and the lag profiles of a few."""

        def compute(bound: BoundField) -> Tables:
            fit = bound.field
            layers = fit.mean_field.layers
            heads = [(n, h) for n in layers for h in range(fit.mean_field.architecture.heads)]
            profiles = {head: fit.lag_profile(*head) for head in heads}
            ranked = sorted(heads, key=lambda head: -profiles[head].attention[1])
            shown = dict.fromkeys(
                ranked[index] for index in (0, len(ranked) // 8, len(ranked) // 2)
            )
            kernel = fit.kernel(*ranked[0], top=24).stack().rename("mass").reset_index()
            return {
                "kernel": kernel.assign(head="{}.{}".format(*ranked[0])),
                "lags": pd.concat(
                    profiles[head].assign(head="{}.{}".format(*head)) for head in shown
                ),
            }

        return self._with_field("kernel", compute)

    def deviation(self) -> Tables:
        def compute(bound: BoundField) -> Tables:
            dials = [af.reliance(bound, seed=self.seed)]
            dials += [
                af.reliance(bound, task=pairs, name=name, seed=self.seed)
                for name, pairs in self._tasks(bound).items()
            ]
            return {
                "heads": af.deviation(bound, probe="induction", seed=self.seed).to_frame(),
                "reliance": pd.concat(
                    dial.to_frame().assign(**_correlations(dial)) for dial in dials
                ),
            }

        return self._with_field("deviation", compute, self.tasks)

    def interventions(self) -> Tables:
        def compute(bound: BoundField) -> Tables:
            text = self._first.part_of(self._first.held_out, _SUBSTITUTION_TOKENS)
            losses = af.substitution_losses(bound, text, modes=MODES, seed=self.seed)
            vectors = (
                af.function_vector(bound, pairs, seed=self.seed).to_frame().assign(task=name)
                for name, pairs in self._tasks(bound).items()
            )
            return {"losses": losses.to_frame(), "vectors": pd.concat(vectors)}

        return self._with_field("interventions", compute, self.tasks)

    def circuit(self) -> Tables:
        return self._with_field("circuit", lambda bound: circuit_tables(bound, self.seed))

    def _tasks(self, bound: BoundField) -> dict[str, list[tuple[str, str]]]:
        """The user's tasks, or else capitalising the corpus's most frequent words."""
        if self.tasks:
            return self.tasks
        words = [token.strip() for token in bound.field.to_frame().token if token.startswith(" ")]
        words = [word for word in words if len(word) > 2 and word.isalpha() and word.islower()]
        return {"capitalize": [(word, word.capitalize()) for word in words[:_TASK_WORDS]]}

    @cached_property
    def _first(self) -> FittedModel:
        """The only model that stays in memory."""
        return self._open(self.models[0])

    def _open(self, name: str) -> FittedModel:
        source = open_model(name, device=self.device, dtype=self.dtype)
        most = self.max_tokens and 2 * self.max_tokens
        text = tokenise(self.corpus, source, self.context, most, self.seed)
        return FittedModel(name, source, *text.halves(4, "a figure", self.seed), self.seed)

    def _with_field(
        self, name: str, compute: Callable[[BoundField], Tables], *settings: Any
    ) -> Tables:
        return self._tables(name, [*self._first.key, *settings], lambda: compute(self._first.bound))

    def _tables(self, name: str, settings: list[Any], compute: Callable[[], Tables]) -> Tables:
        def as_columns() -> dict[str, Any]:
            return {key: table.to_dict("list") for key, table in compute().items()}

        found = cached(self.cache, name, [self.seed, *settings], as_columns)
        return {key: pd.DataFrame(columns) for key, columns in found.items()}


def _correlations(dial: Any) -> dict[str, float]:
    return {key: value for key, value in dial.meta.items() if "correlation" in key}
