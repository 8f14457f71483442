"""How far each head departs from its mean field on some prompts."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.corpus import read_pairs
from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.figures.token_view import StudyView
from attnfield.inputs import probes
from attnfield.inputs.places import Positions, as_places
from attnfield.inputs.prompts import (
    Prompt,
    checked_prompts,
    examples_of,
    prompts_meta,
    read_examples,
)
from attnfield.runtime.entry import entry_point
from attnfield.studies.deviation.detail import PromptDetail
from attnfield.studies.deviation.scores import head_rows, unseen_tokens
from attnfield.studies.token_views import Viewable, study_view
from attnfield.theory.core import limits
from attnfield.theory.core.errors import AttnfieldError
lazy from attnfield.figures.deviation import plot_head_map


@entry_point
@dataclass(repr=False)
class Deviation(Viewable):
    """Rows: layer, head, score with its 95% interval, and each term's share.

    The interval holds the noise of the prompts, the baseline and the fit. A format 1 field gives
    none until it is calibrated.
    `routing_energy` is ‖routing‖² over the energy of the head's whole output.
    """

    bound: BoundField
    prompts: list[Prompt]
    """Each has its token `ids`, and the positions that are `marked` for scoring."""

    def plot(self, ax: Axes | None = None, value: str = "score") -> Axes:
        """A map of one column by layer and head.

        Args:
            ax: where to draw. By default, a new figure.
            value: the column to show.
        """
        return plot_head_map(self.to_frame(), ax, value)

    def top(self, count: int = 10) -> list[dict[str, Any]]:
        """The rows with the highest scores. They serve as `heads=`.

        Args:
            count: how many.
        """
        return sorted(self.rows, key=lambda row: -row["score"])[:count]

    def by_layer(self) -> pd.DataFrame:
        """Each layer's mean score, and its terms' shares of the layer's whole deviation."""
        frame, terms = self.to_frame(), ["routing", "values", "interaction"]
        frame[terms] = frame[terms].mul(frame.energy, axis=0)
        layers = frame.groupby("layer")[["score", *terms, "energy"]].mean()
        layers[terms] = layers[terms].div(layers.energy, axis=0)
        return layers.drop(columns="energy").reset_index()

    def detail(self, prompt: int = 0) -> PromptDetail:
        """One prompt token by token: scores, raw vectors, keys and geometry.

        Args:
            prompt: its index.
        """
        self.bound.source.require_unchanged()
        limits.counted("prompt", prompt, len(self.prompts) - 1, -len(self.prompts))
        return PromptDetail(self.bound, self.prompts[prompt].ids)

    def table(self, by: str, head: tuple[int, int] | None = None) -> list[dict[str, Any]]:
        """The rows that `attnfield deviation --by` prints.

        Args:
            by: "head" or "layer" or, for the first prompt, "token", "key" or "geometry". The keys
                are those of the last scored position.
            head: (layer, head). "key" needs one, and "token" is narrowed to it.
        """
        marked = self.prompts[0].marked
        if head is not None:
            self.bound.mean_field.require_head(*head)
        if by == "head":
            return self.rows
        if by == "layer":
            frame = self.by_layer()
        elif by == "geometry":
            frame = self.detail().geometry()
        elif by == "token":
            frame = self.detail().to_frame()
            frame = (
                frame
                if head is None
                else frame[(frame.layer == head[0]) & (frame["head"] == head[1])]
            )
        elif by == "key" and head is not None:
            frame = self.detail().keys(*head, marked[-1])
        else:
            raise AttnfieldError("rows are by head, layer, token, geometry, or key with a head")
        if by in ("token", "geometry"):
            frame = frame[frame.position.isin(marked)]
        return frame.to_dict("records")

    def view(self, prompt: int = 0) -> StudyView:
        return study_view(self, self.bound, self.prompts, prompt)


@entry_point
def deviation(
    field: FieldLike | BoundField,
    text: Any = None,
    *,
    positions: Positions = None,
    probe: str | None = None,
    repeated: float = defaults.REPEATED,
    task: Any = None,
    shots: int = defaults.SHOTS,
    shuffled: bool = False,
    preamble: bool = True,
    count: int = defaults.PROBE_PROMPTS,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Deviation:
    """Score every head: its mean ‖δ W_O‖², over the same on ordinary text at the same positions.

    Give one of `text`, `probe` and `task`.

    Args:
        field: a field or its path.
        text: a string, whatever `Prompts` takes, windows of ids, or a tokenizer's output.
        positions: score only these. Each is an index, with the start token as 0 and a prompt's
            last token as -1, the name of a place, or a piece of the text.
        probe: "induction", which is scored on the second half of repeated random tokens.
        repeated: the share of the probe that repeats.
        task: pairs of input and output, or their file. The last position is scored.
        shots: examples in each prompt of a task.
        shuffled: give the examples wrong answers.
        preamble: put prose first, so that the number of shots does not move the question.
        count: how many prompts a probe or a task makes.
        seed: draws them.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> result = af.deviation(field, probe="induction", count=8)
        >>> result.top(1)[0]["score"] > 2
        True
        >>> af.deviation(field, "The cat sat on the", positions=-1).detail().tokens[1:]
        ['The', ' cat', ' sat', ' on', ' the']
    """
    if sum(source is not None for source in (text, probe, task)) != 1:
        raise AttnfieldError("give exactly one of a text, a probe and a task")
    if probe not in (None, "induction"):
        raise AttnfieldError(f"there is no probe {probe!r}: the probe is 'induction'")
    limits.counted("--count", count, limits.PROMPTS)
    limits.counted("--shots", shots, limits.SHOTS, least=0)
    limits.counted("--seed", seed, limits.SEED, least=0)
    places, text = as_places(positions), None if text is None else checked_prompts(text)
    pairs = None if task is None else read_pairs(task)
    bound = bind(field, **options)
    if pairs is not None:
        queries = probes.draw_queries(pairs, count, seed)
        asked = probes.few_shot_questions(bound, pairs, queries, shots, seed, shuffled)
        probes.require_few_shots(max(len(q.ids) for q in asked), bound.field.mean_field.context)
        asked = probes.after_preamble(bound, asked) if preamble else asked
        prompts = [question.asked for question in asked]
        source = {
            "source": "task",
            "shots": shots,
            "shuffled": shuffled,
            "preamble": preamble,
            "seed": seed,
        }
    elif probe is not None:
        prompts = probes.induction_prompts(bound, repeated, count, seed)
        source = {"source": "induction", "repeated": repeated, "seed": seed}
    else:
        prompts, source = [one.at(places) for one in read_examples(bound, text)], {"source": "text"}
    if places is not None and text is None:
        prompts = [one.at(places) for one in examples_of(bound, [ids for ids, _ in prompts])]
    bound.field.mean_field.require_length(max(len(prompt.ids) for prompt in prompts))

    rows = head_rows(bound, prompts)
    meta = {**prompts_meta(bound, prompts), **source}
    meta["tokens"] = sum(len(prompt.marked) for prompt in prompts)
    meta["unseen_tokens"] = unseen_tokens(bound, prompts)
    meta["mean_score"] = float(np.mean([row["score"] for row in rows]))
    return Deviation(meta, rows, bound, prompts)
