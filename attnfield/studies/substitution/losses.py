"""What substitution costs, on a corpus or on prompts, for many heads at once or head by head."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Unpack

import torch
from torch import Tensor
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.inputs.heads import Choice, Group, Heads, as_groups, choose
from attnfield.inputs.ids import is_token_batch
from attnfield.inputs.places import Positions, as_places
from attnfield.inputs.prompt_rows import Prompts, describes_prompts
from attnfield.inputs.prompts import checked_prompts, prompts_meta, read_examples
from attnfield.inputs.readout import Metric, Readout, require_metric
from attnfield.inputs.tokenised import checked, tokenise_for
from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.studies.substitution.block import index_marks, require_indices
from attnfield.studies.substitution.trials import Trial, mean_columns, on_prompts, run_trials
from attnfield.theory.analysis.substitution import Mode, require_mode
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import batch_tokens
from attnfield.theory.core.windows import PADDING, Windows, batches
lazy from attnfield.figures.interventions import plot_head_sweep, plot_substitution


@dataclass(repr=False)
class Substitution(Result):
    """Rows: mode, loss in nats, and loss_increase over intact, with 95% intervals.

    On prompts the loss is that of the answer, and rows also have the metric and the effect: the
    intact metric less this one.
    """

    def plot(self, ax: Axes | None = None) -> Axes:
        """The cost of each mode.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_substitution(self.to_frame(), ax)


@dataclass(repr=False)
class HeadSweep(Result):
    """Rows: layer, head, and the columns of `Substitution`, with that head alone replaced."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The cost of each mode, for the 20 costliest heads.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_head_sweep(self.to_frame(), ax)


@entry_point
def substitution_losses(
    field: FieldLike | BoundField,
    corpus: Any,
    *,
    heads: Heads | Group | Iterable[Group] = None,
    but: Heads = None,
    modes: Sequence[Mode] = ("pattern", "values", "context", "corpus"),
    positions: Positions = None,
    metric: Metric = None,
    context: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Substitution:
    """The loss or a metric, intact and with `heads` replaced in each mode.

    Args:
        field: a field or its path.
        corpus: a corpus, scored by next-token loss, or `Prompts`, scored by `metric`. Rows with
            answers or places are prompts, and so are short texts given with `positions`, unless
            `context` or `max_tokens` is given.
        heads: by default all. Or several `Group`s.
        but: heads to leave as they are.
        modes: a row for each. It serves the groups that have no mode of their own.
        positions: where heads are replaced, by default everywhere.
        metric: as in `attribute`. With one, `corpus` is read as prompts.
        context: the length of a corpus's windows, by default the field's.
        max_tokens: the most to read of a corpus.
        seed: chooses the text, where `max_tokens` leaves some out.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> result = af.substitution_losses(field, held_out, modes=["context"], max_tokens=1000)
        >>> intact, context = result.rows
        >>> context["loss"] > intact["loss"]
        True
    """
    groups, places = as_groups(heads, but), as_places(positions)
    if all(group.mode for group in groups):
        modes = ["+".join(dict.fromkeys(str(group.mode) for group in groups))]  # type: ignore[list-item]
    placed = places is not None or any(group.positions is not None for group in groups)
    subject = _Subject(
        field, corpus, placed, (context, max_tokens) != (None, None), metric, options
    )
    trials = [
        [choose(subject.field, one, mode, places) for one in groups] for mode in _listed(modes)
    ]
    meta, columns = subject.measure(trials, context, max_tokens, seed)
    names = ("intact", *_listed(modes))
    replaced = {(n, h) for one in trials[0] for n, some in one.heads.items() for h in some}
    rows = [{"mode": name, **row} for name, row in zip(names, columns, strict=True)]
    return Substitution({**meta, "heads": len(replaced)}, rows)


@entry_point
def head_sweep(
    field: FieldLike | BoundField,
    corpus: Any,
    *,
    heads: Heads = None,
    but: Heads = None,
    modes: Sequence[Mode] = ("context", "mean", "zero"),
    positions: Positions = None,
    metric: Metric = None,
    context: int | None = None,
    max_tokens: int | None = defaults.SWEEP_TOKENS,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> HeadSweep:
    """Replace one head at a time by its mean field, by its mean output, and by zero.

    Args:
        field: a field or its path.
        corpus: a corpus or `Prompts`, as in `substitution_losses`.
        heads: those to try, by default all.
        but: heads to leave out.
        modes: a row for each head in each.
        positions: where a head is replaced, by default everywhere.
        metric: as in `attribute`. With one, `corpus` is read as prompts.
        context: the length of a corpus's windows, by default the field's.
        max_tokens: the most to read of a corpus. Prompts are all used.
        seed: chooses the text, where `max_tokens` leaves some out.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> sweep = af.head_sweep(field, prompts, heads=[3], modes=["context"])
        >>> [(row["layer"], row["head"]) for row in sweep.rows]
        [(3, 0), (3, 1), (3, 2), (3, 3)]
    """
    places = as_places(positions)
    cut = context is not None or max_tokens not in (None, defaults.SWEEP_TOKENS)
    subject = _Subject(field, corpus, places is not None, cut, metric, options)
    chosen = choose(subject.field, Group(heads, but=but), "intact", None).heads
    keys = [(n, head, mode) for n in chosen for head in chosen[n] for mode in _listed(modes)]
    if not keys:
        raise AttnfieldError("there is no head to sweep")
    trials = [[Choice(mode, {layer: [head]}, places)] for layer, head, mode in keys]
    if subject.examples and max_tokens == defaults.SWEEP_TOKENS:
        max_tokens = None
    meta, (intact, *columns) = subject.measure(trials, context, max_tokens, seed)
    meta |= {f"intact_{name}": intact[name] for name in ("loss", "metric") if name in intact}
    rows = [
        {"layer": layer, "head": head, "mode": mode, **row}
        for (layer, head, mode), row in zip(keys, columns, strict=True)
    ]
    return HeadSweep(meta, rows)


def _listed(modes: Sequence[Mode]) -> list[Any]:
    if not (listed := modes.split(",") if isinstance(modes, str) else list(modes)):
        raise AttnfieldError("--modes must name at least one mode")
    return listed


class _Subject:
    """What a study is scored on: prompts, or else a corpus."""

    def __init__(
        self, field: Any, given: Any, placed: bool, cut: bool, metric: Metric, options: ModelOptions
    ):
        """`placed` is whether positions were given, and `cut` whether options of a corpus were."""
        require_metric(metric)
        is_prompts = isinstance(given, Prompts) or metric is not None
        sample = given
        if isinstance(given, Iterator):
            sample = list(islice(given, 1))
            given = chain(sample, given)
        is_prompts |= not cut and (describes_prompts(sample) or (placed and is_token_batch(given)))
        self.given = checked_prompts(given) if is_prompts else checked(given)
        self.bound, self.metric = bind(field, **options), metric
        self.field = self.bound.field.mean_field
        self.examples = read_examples(self.bound, self.given) if is_prompts else []
        is_listed = isinstance(given, list | tuple) and not getattr(self.given, "files", None)
        if placed and is_listed and not (is_prompts or cut):
            # Joined into windows, short texts would lose the positions that were meant.
            examples = read_examples(self.bound, given)
            if all(len(example.ids) <= self.field.context for example in examples):
                self.examples = examples

    def measure(
        self, trials: Sequence[Trial], context: int | None, max_tokens: int | None, seed: int
    ) -> tuple[dict[str, Any], list[dict[str, float]]]:
        """The labels, and the columns of the intact model and then of each trial."""
        for mode in {choice.mode for trial in trials for choice in trial}:
            require_mode(mode, with_contrast=bool(self.examples))
        if not self.examples:
            return self._on_corpus(trials, context, max_tokens, seed)
        if context is not None or max_tokens is not None:
            raise AttnfieldError("--context and --max-tokens cut up a corpus, and not prompts")
        readout = Readout(self.bound, self.examples, self.metric)
        metric, loss = on_prompts(readout, trials)
        meta = {**prompts_meta(self.bound, self.examples), "metric": readout.name}
        tables = {"metric": metric, "effect": metric[0] - metric}
        return meta, mean_columns({**tables, "loss": loss, "loss_increase": loss - loss[0]})

    def _on_corpus(
        self,
        trials: Sequence[Trial],
        context: int | None,
        max_tokens: int | None,
        seed: int,
    ) -> tuple[dict[str, Any], list[dict[str, float]]]:
        bound = self.bound
        text = tokenise_for(bound, self.given, max_tokens, seed, context)
        windows = text.windows()
        for some in {tuple(one.places) for trial in trials for one in trial if one.places}:
            _require_scored(bound, windows, some)
        meta = {**bound.meta(windows), **text.meta, "seed": seed}
        sums, counts = run_trials(bound, _window_batches(bound, windows, "Substituting"), trials)
        loss = sums / counts.clip(1)
        return meta, mean_columns(
            {"loss": loss, "loss_increase": loss - loss[0]}, text.documents(), counts[0]
        )


@dataclass
class _WindowBatch:
    bound: BoundField
    indices: list[int]
    tokens: Tensor

    @property
    def contrasts(self) -> Tensor:
        raise AttnfieldError("a corpus has no contrasts")

    def marked(self, places: Any) -> Tensor:
        """The start token and a window's last have nothing to score."""
        real = self.tokens != PADDING
        marks = index_marks(list(places), real.sum(1), real.shape[1])
        marks[:, 0] = marks[:, -1] = False
        return marks & real.roll(-1, 1)

    def read(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's total loss, and its number of predicted tokens."""
        targets = self.tokens[:, 1:]
        losses = self.bound.decoder.losses(residual[:, :-1], targets.clamp_min(0))
        real = (targets != PADDING).to(losses.device)
        return losses.where(real, 0).sum(1, dtype=torch.float64), real.sum(1, dtype=torch.float64)


def _window_batches(
    bound: BoundField, windows: Windows, label: str | None = None
) -> Iterator[_WindowBatch]:
    done = 0
    for tokens in batches(windows, batch_tokens(bound.decoder), label):
        indices = list(range(done, done := done + len(tokens)))
        yield _WindowBatch(bound, indices, tokens.to(bound.decoder.device))


def _require_scored(bound: BoundField, windows: Windows, places: tuple[Any, ...]) -> None:
    advice = "To score what follows each prompt, give af.Prompts (--prompts)"
    if not all(isinstance(place, int) for place in places):
        raise AttnfieldError(f"a corpus is cut into windows, whose positions are numbers. {advice}")
    require_indices(list(places), windows.shape[1])
    if not any(batch.marked(places).any() for batch in _window_batches(bound, windows)):
        raise AttnfieldError(
            "there is nothing to score at these positions: position 0 is the start token, and no "
            f"token follows a window's last. {advice}"
        )
