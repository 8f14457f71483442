"""What is recorded at each checkpoint of a model's training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from attnfield.fields.binding import BoundField
from attnfield.inputs.prompts import Prompt, prompt_batches
from attnfield.inputs.tokenised import TokenisedCorpus
from attnfield.result import Result
from attnfield.studies.deviation.study import deviation
from attnfield.studies.substitution.losses import substitution_losses
from attnfield.theory.analysis.head_profiles import profiles
from attnfield.theory.analysis.induction import induction_scores
lazy from attnfield.figures.training import plot_training

_DEVIATION_TOKENS = 8192
_LEARNED = 0.1
"""The rise in the induction score that marks an induction head."""


@dataclass(repr=False)
class Training(Result):
    """Rows: step, loss, corpus_loss and context_loss with every head substituted, corpus_gap and
    context_gap (those less the loss, on the same text), deviation (Σ ‖δ W_O‖² as a share of the
    heads' output energy), its routing share, and the best head's previous_token_score and
    induction_score. Losses and gaps have 95% intervals."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The losses and the induction score by step.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_training(self.to_frame(), ax, self.meta["induction_onset"])


def checkpoint_row(
    bound: BoundField, held_out: TokenisedCorpus, probe: list[Prompt]
) -> dict[str, Any]:
    """The induction score is the best head's, on the marked positions of `probe`."""
    row: dict[str, Any] = {}
    for found in substitution_losses(bound, held_out, modes=("corpus", "context")).rows:
        prefix = "" if found["mode"] == "intact" else f"{found['mode']}_"
        row |= {prefix + key: found[key] for key in ("loss", "loss_low", "loss_high")}
        if prefix:
            row |= {f"{prefix}gap{e}": found[f"loss_increase{e}"] for e in ("", "_low", "_high")}
    some = held_out.windows()[: max(1, _DEVIATION_TOKENS // held_out.context)]
    heads = deviation(bound, some).to_frame()
    row["deviation"] = float(heads.energy.sum() / heads.output_energy.sum())
    row["routing"] = float(heads.routing @ heads.energy / heads.energy.sum())
    field = bound.field.mean_field
    row["previous_token_score"] = max(
        float(profiles(field, n).previous.max()) for n in field.layers
    )
    weighted = sum(
        induction_scores(bound.model, tokens, marked).cpu().numpy() * int(marked.sum())
        for _, tokens, marked in prompt_batches(bound.model, probe)
    )
    row["induction_score"] = float(np.max(weighted)) / sum(len(prompt.marked) for prompt in probe)
    return row


def onsets(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The checkpoints at which the induction score and the context gap end their steepest rise,
    and the context gap at the last checkpoint before induction, which the paper says is none."""

    def steepest(values: list[float]) -> int | None:
        rises = np.diff(values)
        return rows[int(rises.argmax()) + 1]["step"] if (rises > 0).any() else None

    scores = [row["induction_score"] for row in rows]
    learned = [n for n, score in enumerate(scores) if score - scores[0] > _LEARNED]
    before = rows[learned[0] - 1] if learned else {}
    return {
        "induction_onset": steepest(scores) if learned else None,
        "context_gap_onset": steepest([row["context_loss"] - row["loss"] for row in rows]),
        "step_before_induction": before.get("step"),
        "gap_before_induction": before.get("context_gap"),
    }
