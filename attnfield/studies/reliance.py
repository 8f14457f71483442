"""Does deviation grow with the model's reliance on its context?"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
from torch import Tensor
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.corpus import read_pairs
from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.inputs import probes
from attnfield.inputs.prompts import Prompt, batch_losses, mean_losses, stacked
from attnfield.result import Result, interval_columns
from attnfield.runtime.entry import entry_point
from attnfield.studies.deviation.scores import score_prompts, warn_of_missing_intervals
from attnfield.theory.analysis import metrics
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
lazy from attnfield.figures.deviation import plot_reliance

SHARES, SHOTS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), (0, 1, 2, 3, 5, 10)


@dataclass(repr=False)
class Reliance(Result):
    """Rows: probe, level, the mean score over heads, and reliance in nats, with 95% intervals.

    `meta` has Spearman's correlation of score with reliance and with the level, over prompts.
    """

    def plot(self, ax: Axes | None = None) -> Axes:
        """The mean score against the reliance on the context.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_reliance(self.to_frame(), ax)


@entry_point
def reliance(
    field: FieldLike | BoundField,
    *,
    task: Any = None,
    name: str | None = None,
    levels: Sequence[float] | None = None,
    count: int = defaults.PROBE_PROMPTS,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Reliance:
    """Turn a probe's dial, and set deviation beside the loss that the context saves.

    The levels are shares of a random sequence that repeat or, with a `task`, numbers of shots.
    A task is also run with shuffled labels, as a control.

    Args:
        field: a `Field`, or the path of one.
        task: pairs of input and output, or a file of them. By default, the induction probe.
        name: the task's label in the rows. By default its file's name.
        levels: by default the shares 0, 0.2, …, 1, or 0, 1, 2, 3, 5 and 10 shots.
        count: prompts at each level.
        seed: draws the prompts.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> none, all_repeated = af.reliance(field, levels=[0, 1], count=8).rows
        >>> all_repeated["reliance"] > none["reliance"]
        True
    """
    dial = np.ravel((SHARES if task is None else SHOTS) if levels is None else levels).tolist()
    if task is not None and any(shots % 1 != 0 for shots in dial):
        raise AttnfieldError(f"a task's levels are whole numbers of shots, not {dial}")
    limits.counted("--seed", seed, limits.SEED, least=0)
    if limits.counted("--count", count, limits.PROMPTS) < 2 or len(set(dial)) < 2:
        raise AttnfieldError("a correlation needs at least two levels and two prompts")
    pairs = None if task is None else read_pairs(task)
    bound = bind(field, **options)
    warn_of_missing_intervals(bound)
    if pairs is None:
        series = {"induction": [_induction(bound, x, count, seed) for x in track(dial, "Levels")]}
    else:
        name = name or (Path(task).stem if isinstance(task, str | Path) else "task")
        right, shuffled = _few_shot(bound, pairs, dial, count, seed)
        series = {name: right, f"{name}, shuffled": shuffled}
    rows = [
        {
            "probe": label,
            "level": level,
            **interval_columns("score", measured.score),
            **interval_columns("reliance", metrics.mean_interval(measured.saved)),
        }
        for label, found in series.items()
        for level, measured in zip(dial, found, strict=True)
    ]
    first = next(iter(series.values()))
    scores, saved = np.stack([(level.scores, level.saved) for level in first], axis=1)
    turned = np.broadcast_to(np.array(dial, float)[:, None], scores.shape)
    meta = {**bound.meta(), "prompts_per_level": count, "seed": seed}
    meta |= interval_columns("rank_correlation", metrics.rank_correlation(scores, saved))
    meta |= interval_columns("level_correlation", metrics.rank_correlation(scores, turned))
    return Reliance(meta, rows)


class _Level(NamedTuple):
    scores: np.ndarray
    """Each prompt's, averaged over heads."""
    score: metrics.Interval
    saved: np.ndarray
    """The loss that each prompt's context saves."""


def _induction(bound: BoundField, share: float, count: int, seed: int) -> _Level:
    prompts, bare = (
        probes.induction_prompts(bound, share, count, seed, with_context=given)
        for given in (True, False)
    )
    predicted, bare = ([Prompt(ids, at[:-1]) for ids, at in some] for some in (prompts, bare))
    scores, score, losses = _measure(bound, prompts, predicted)
    return _Level(scores, score, mean_losses(bound, bare) - losses)


def _few_shot(
    bound: BoundField, pairs: list[probes.Pair], levels: Sequence[float], count: int, seed: int
) -> list[list[_Level]]:
    """The levels with the right labels, and then with shuffled ones."""
    queries = probes.draw_queries(pairs, count, seed)

    def answered(shots: int, shuffled: bool) -> list[Prompt]:
        asked = probes.few_shot_questions(bound, pairs, queries, shots, seed, shuffled)
        return [question.answered for question in probes.after_preamble(bound, asked)]

    # With no shots there is nothing to shuffle.
    series = [[(int(n), shuffled and int(n) > 0) for n in levels] for shuffled in (False, True)]
    prompts = {key: answered(*key) for keys in series for key in keys}
    bound.field.mean_field.require_length(max(len(ids) for p in prompts.values() for ids, _ in p))
    found = {
        key: _measure(bound, [Prompt(ids, [marked[0]]) for ids, marked in some], some)
        for key, some in track(list(prompts.items()), "Levels")
    }
    bare = 0, False
    without = found[bare][2] if bare in found else mean_losses(bound, answered(*bare))
    return [[_Level(*found[key][:2], without - found[key][2]) for key in keys] for keys in series]


def _measure(
    bound: BoundField, scored: list[Prompt], predicted: list[Prompt]
) -> tuple[np.ndarray, metrics.Interval, np.ndarray]:
    """Each prompt's score, their mean and each one's loss, from one pass. The two lists differ
    only in the positions that are marked."""
    losses = np.empty(len(scored))

    def read(indices: list[int], output: Tensor) -> None:
        tokens, marked = stacked([predicted[index] for index in indices], bound.model.device)
        losses[indices] = batch_losses(bound, tokens, marked, output)

    sums, scores = score_prompts(bound, scored, read)
    mean = scores.mean()
    terms = (scores / (mean or 1) - (mean > 0)) / (len(scores) * (len(scores) - 1)) ** 0.5
    factor = np.exp(metrics.margin(metrics.Noise.of(terms), *sums.noise_of_mean()))
    return scores, metrics.Interval(mean, mean / factor, mean * factor), losses
