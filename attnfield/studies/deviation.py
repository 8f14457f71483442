"""How far each head departs from its mean field on some prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor

from attnfield import probes
from attnfield.corpus import read_pairs
from attnfield.pairing import FieldLike, ModelOptions, Pairing, pair
from attnfield.prompts import Prompt, prompt_batches, read_prompts
from attnfield.result import Result
from attnfield.studies.prompt_detail import PromptDetail, shares
from attnfield.theory.deviation import Energies, batch_energies, output_metrics
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.expectation import Expectation
from attnfield.theory.ratio import ratio

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from attnfield.figures.token_view import TokenView

_Z_95 = 1.96


@dataclass(repr=False)
class Deviation(Result):
    """Rows: layer, head, score with its 95% interval over prompts, and each term's share.

    `routing_energy` is ‖routing‖² over the energy of the head's whole output.
    """

    pairing: Pairing
    prompts: list[Prompt]

    def plot(self, ax: "Axes | None" = None, value: str = "score") -> "Axes":
        from attnfield.figures.deviation import plot_head_map

        return plot_head_map(self.to_frame(), ax, value)

    def top(self, count: int = 10) -> list[dict[str, Any]]:
        """The rows with the highest scores."""
        return sorted(self.rows, key=lambda row: -row["score"])[:count]

    def by_layer(self) -> "pd.DataFrame":
        """Each layer's mean score, and its terms' shares of the layer's whole deviation."""
        frame, terms = self.to_frame(), ["routing", "values", "interaction"]
        frame[terms] = frame[terms].mul(frame.energy, axis=0)
        layers = frame.groupby("layer")[["score", *terms, "energy"]].mean()
        layers[terms] = layers[terms].div(layers.energy, axis=0)
        return layers.drop(columns="energy").reset_index()

    def detail(self, prompt: int = 0) -> PromptDetail:
        """One prompt token by token: scores, raw vectors, keys and geometry."""
        self.pairing.subject.require_unchanged()
        return PromptDetail(self.pairing, self.prompts[prompt].ids)

    def table(self, by: str, head: tuple[int, int] | None = None) -> list[dict[str, Any]]:
        """Rows by head or layer or, for the first prompt, by token, key or geometry.

        The keys are those of the last scored position.
        """
        marked = self.prompts[0].marked
        if head is not None:
            self.pairing.mean_field.require_head(*head)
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

    def view(self, prompt: int = 0) -> "TokenView":
        scores = np.array([row["score"] for row in self.rows])
        return self.detail(prompt).view(scores.reshape(len(self.pairing.mean_field.layers), -1))

    def to_html(self, prompt: int = 0) -> str:
        """A whole page that works offline."""
        from attnfield.figures.token_view import view_page

        return view_page(
            self.view(prompt), f"Deviation in {self.meta['model']}", self._note(prompt)
        )

    def _repr_html_(self) -> str:
        from attnfield.figures.token_view import view_fragment

        return view_fragment(self.view(), self._note(0))

    def _note(self, prompt: int) -> str:
        notes = {
            f"The map covers {len(self.prompts)} prompts; the text is number {prompt + 1}.": len(
                self.prompts
            )
            > 1,
            f"The field was fitted on other weights ({self.meta['fitted_model']}).": self.meta[
                "other_weights"
            ],
            "The field was fitted to this text, so scores are too low.": self.meta["in_sample"],
        }
        return " ".join(note for note, applies in notes.items() if applies)


def deviation(
    field: FieldLike | Pairing,
    text: Any = None,
    *,
    positions: Sequence[int] | None = None,
    probe: str | None = None,
    repeated: float = 1.0,
    task: Any = None,
    shots: int = 10,
    shuffled: bool = False,
    preamble: bool = True,
    count: int = 32,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Deviation:
    """Score every head: its mean ‖δ W_O‖², over the same on ordinary text at the same positions.

    Give one of: `text` (a string, several, or windows of ids); `probe="induction"`, scored on
    the second half of `count` random sequences; or a `task` of pairs, scored at the last position
    of `count` prompts with `shots` examples each, after a `preamble` that fixes that position.
    `positions` scores only those of each prompt: from the start token, or from the end if negative.
    """
    if sum(source is not None for source in (text, probe, task)) != 1:
        raise AttnfieldError("give exactly one of a text, a probe and a task")
    if probe not in (None, "induction"):
        raise AttnfieldError(f"there is no probe {probe!r}: the probe is 'induction'")
    if count < 1:
        raise AttnfieldError(f"--count must be at least 1, not {count}")
    pairs = None if task is None else read_pairs(task)
    pairing = pair(field, **options)
    if pairs is not None:
        queries = probes.draw_queries(pairs, count, seed)
        asked = probes.few_shot_questions(pairing, pairs, queries, shots, seed, shuffled)
        asked = probes.after_preamble(pairing, asked) if preamble else asked
        prompts = [question.asked for question in asked]
        source = {
            "source": "task",
            "shots": shots,
            "shuffled": shuffled,
            "preamble": preamble,
            "seed": seed,
        }
    elif probe is not None:
        prompts = probes.induction_prompts(pairing, repeated, count, seed)
        source = {"source": "induction", "repeated": repeated, "seed": seed}
    else:
        prompts, source = read_prompts(pairing, text), {"source": "text"}
    if positions is not None:
        prompts = [prompt.at(positions) for prompt in prompts]
    pairing.field.mean_field.require_length(max(len(prompt.ids) for prompt in prompts))

    rows = _head_rows(pairing, prompts)
    types = pairing.field.mean_field.types
    measured = np.concatenate([prompt.ids[prompt.marked] for prompt in prompts])
    joined = np.concatenate([prompts[0].ids[:1], *(prompt.ids[1:] for prompt in prompts)])
    meta = {
        **pairing.meta(joined[None]),
        **source,
        "prompts": len(prompts),
        "tokens": len(measured),
    }
    meta["unseen_tokens"] = int((types.row_of_id.cpu()[measured] >= types.seen).sum())
    meta["mean_score"] = float(np.mean([row["score"] for row in rows]))
    return Deviation(meta, rows, pairing, prompts)


def prompt_sums(pairing: Pairing, prompts: Sequence[Prompt]) -> Iterator[tuple[list[int], Tensor]]:
    """For each batch, its prompts' numbers and [6, layers, H, B]: the five `Energies` and the
    baseline, each summed over a prompt's marked positions."""
    model, field = pairing.model, pairing.mean_field
    output_metric, baselines = output_metrics(model, field), field.baselines
    for indices, tokens, marked in prompt_batches(model, prompts, "Measuring deviation"):
        found = batch_energies(Expectation(model, field, tokens), output_metric)
        parts = (*found, baselines[:, :, None, : tokens.shape[1]])
        yield indices, torch.stack([(part * marked).sum(-1) for part in parts]).double().cpu()


def _head_rows(pairing: Pairing, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    sums, moments = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for _, found in prompt_sums(pairing, prompts):
        top, bottom = found[0], found[-1]
        sums = sums + found.sum(-1)
        moments = moments + torch.stack([top * top, top * bottom, bottom * bottom]).sum(-1)
    energies, baseline, count = Energies(*sums[:-1]), sums[-1], len(prompts)
    tokens = sum(len(prompt.marked) for prompt in prompts)
    score = ratio(energies.total, baseline)
    # The standard error of a ratio of sums, from moments, so that no prompt has to be kept.
    scatter = (moments[0] - 2 * score * moments[1] + score**2 * moments[2]).clamp_min(0)
    error = ratio((scatter * count / max(1, count - 1)).sqrt(), baseline)
    margin = _Z_95 * error if count > 1 else torch.nan
    columns = {
        "score": score,
        "score_low": (score - margin).clamp_min(0),
        "score_high": score + margin,
        **shares(energies),
        "routing_energy": ratio(energies.routing_alone, energies.output),
        "energy": energies.total / tokens,
        "output_energy": energies.output / tokens,
    }
    tables = {name: table.tolist() for name, table in columns.items()}
    return [
        {"layer": layer, "head": head, **{name: table[row][head] for name, table in tables.items()}}
        for row, layer in enumerate(pairing.mean_field.layers)
        for head in range(score.shape[1])
    ]
