"""What an experiment can measure, each with its prediction."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.stats import sem

from attnfield.simulator.synthetic import Language, Markov, SyntheticModel, Zipf, measure
from attnfield.simulator.synthetic.parts import InductionMatch
from attnfield.theory import closed_forms
from attnfield.theory.analysis.closure import closure_rollout
from attnfield.theory.analysis.rollout import centroid_rollout
from attnfield.theory.core.blocks import attentions, block_outputs
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.patterns import head_matrix
from attnfield.theory.core.windows import batches

Row = dict[str, Any]
MeasureFunction = Callable[..., Iterable[Row] | Row]
_NUMBERS = "predicted", "measured", "standard_error"


def kernel_rows(model: SyntheticModel, language: Language, tokens: np.ndarray) -> Iterator[Row]:
    """K[s, t], against the exact kernel of the head's pair, lag and sink parts."""
    shape = model.architecture
    if not isinstance(language, Markov | Zipf) or not shape.causal:
        raise AttnfieldError('measure "kernel" needs a causal model and a zipf or markov language')
    found = measure.measure_kernels(model, tokens)
    for layer, head in np.ndindex(shape.layers, shape.heads):
        start = shape.start_token is not None
        weights = model.heads[layer][head].weights(model.types, tokens.shape[1], start)
        for (s, t), exact in np.ndenumerate(
            closed_forms.exact_kernel(language.transition, *weights)
        ):
            at, name = (layer, head, s, t), f"{layer}.{head} K[{s}, {t}]"
            labels = {"layer": layer, "head": head, "query": s, "key": t}
            yield row(name, exact, found.value[at], found.standard_error[at], **labels)


def induction_rows(model: SyntheticModel, language: Language, tokens: np.ndarray) -> Iterator[Row]:
    """The attention on the keys that follow the query's type, where there are any.

    The prediction for n such keys among m others is n·e^κ / (n·e^κ + m), from the match alone.
    """
    sums = [_match_sums(model, batch) for batch in batches(tokens, 2**20 // tokens.shape[1])]
    if not sums[0]:
        raise AttnfieldError('measure "induction" needs a head with an induction part')
    for layer, head in sums[0]:
        by_window = np.vstack([some[layer, head] for some in sums])[:, None]
        if not by_window[..., 2].any():
            raise AttnfieldError(f"no query of head {layer}.{head} has a match: raise context")
        found = measure.ratio_estimate(by_window[..., :2], by_window[..., 2])
        (predicted, measured), error = found.value[0], found.standard_error[0, 1]
        yield row(f"head {layer}.{head}", predicted, measured, error, layer=layer, head=head)


def _match_sums(model: SyntheticModel, batch: torch.Tensor) -> dict[tuple[int, int], np.ndarray]:
    """By head and window, [B, 3]: the predicted mass, the measured mass and the queries."""
    ids, (i, j) = batch.numpy(), np.indices((batch.shape[1],) * 2)
    visible = (j <= i) | (not model.architecture.causal)
    matches = (
        (ids[:, :, None] == np.roll(ids, 1, axis=1)[:, None]) & visible & (j > 0) & (j != i + 1)
    )
    count, others = matches.sum(2), visible.sum(1) - matches.sum(2)
    sums = {}
    for layer, attention in enumerate(attentions(model, batch, model.architecture.layers)):
        for index, head in enumerate(model.heads[layer]):
            parts = [part for part in head.parts if isinstance(part, InductionMatch)]
            if not parts:
                continue
            triggers = np.array([part.by_query(model.types) for part in parts]).any(0)
            counted = np.append(triggers, False)[ids] & (count > 0)
            gain = np.append(head.match_logits(model.types), 0)[ids] + np.log(count.clip(min=1))
            predicted = closed_forms.induction_attention(gain, others)
            measured = (head_matrix(attention.pattern, index).numpy() * matches).sum(2)
            sums[layer, index] = (np.array([predicted, measured, counted]) * counted).sum(2).T
    return sums


def deviation_rows(model: SyntheticModel, language: Language, tokens: np.ndarray) -> Iterator[Row]:
    """The mean of ‖term·W_O‖² on the half of the windows that the field was not fitted to.

    The prediction is 0 for the routing of a planted head and for values that depend on the type
    alone. Otherwise there is none.
    """
    fitted, held_out = np.array_split(tokens, 2)
    found = measure.measure_energies(model, measure.fit(model, fitted), held_out)
    energies = {
        "routing": found.routing_alone,
        "values": (found.total - 2 * found.routing + found.routing_alone).clamp_min(0),
    }
    for layer, head in np.ndindex(found.total.shape[:2]):
        vanishes = {
            "routing": model.heads[layer][head].is_planted,
            "values": layer == 0 and not model.positional,
        }
        for term, energy in energies.items():
            draws, predicted = energy[layer, head].numpy(), 0.0 if vanishes[term] else None
            labels = {"layer": layer, "head": head, "term": term}
            yield mean_row(f"{layer}.{head} {term}", predicted, draws, **labels)


def rollout_rows(
    closure: bool, model: SyntheticModel, language: Language, tokens: np.ndarray
) -> Iterator[Row]:
    """How far the centroids move from the embeddings, against the centroid rollout or the closure.

    Both moves are projected on the predicted one, and averaged over held-out tokens. That keeps
    the measurement linear, so sampling noise does not inflate it.
    """
    fitted, held_out = np.array_split(tokens, 2)
    field, types = measure.fit(model, fitted, measure.EXACT_ROUNDS if closure else 1), model.types
    inputs = torch.from_numpy(measure.by_id(field, field.inputs, types))
    rolled = (closure_rollout if closure else centroid_rollout)(model, field).transpose(0, 1)
    moves = torch.from_numpy(measure.by_id(field, rolled, types)).transpose(0, 1) - inputs
    tracked = torch.from_numpy(measure.by_id(field, torch.ones(field.types.tracked), types))
    moves *= tracked[:, None]
    directions, first = torch.nn.functional.normalize(moves, dim=2), int(field.types.has_start)
    along = []
    for batch in batches(held_out, measure.BATCH_TOKENS):
        text, by_layer = batch[:, first:], []
        for residual, direction in zip(block_outputs(model, batch), directions, strict=True):
            by_layer.append(((residual[:, first:] - inputs[text]) * direction[text]).sum(2).mean(1))
        along.append(torch.stack(by_layer))
    for layer, draws in enumerate(torch.cat(along, dim=1).numpy()):
        predicted = moves[layer].norm(dim=1).numpy()[held_out[:, first:]].mean()
        yield mean_row(f"after layer {layer}", predicted, draws, layer=layer)


def row(
    quantity: str, predicted: Any, measured: Any, standard_error: Any = 0.0, **labels: Any
) -> Row:
    """One line of a measure's result.

    Args:
        quantity: its name, the same at every point of a sweep.
        predicted: a number, or None where the theory has none.
        measured: a number.
        standard_error: of the measurement.
        labels: further columns, such as `layer=0`.
    """
    try:
        numbers = (
            None if predicted is None else float(predicted),
            float(measured),
            float(standard_error),
        )
    except TypeError, ValueError:
        raise AttnfieldError(
            f"the predicted, measured and standard_error of {quantity!r} must each be one number"
        ) from None
    plain = {name: v.item() if isinstance(v, np.generic) else v for name, v in labels.items()}
    return {"quantity": str(quantity), **plain, **dict(zip(_NUMBERS, numbers, strict=True))}


def mean_row(quantity: str, predicted: Any, samples: ArrayLike, **labels: Any) -> Row:
    """A `row` for the mean of independent samples, with its standard error.

    Args:
        quantity: its name.
        predicted: a number, or None.
        samples: [N], such as one number for each window.
        labels: further columns.
    """
    draws = np.asarray(samples, dtype=np.float64)
    if draws.ndim != 1 or len(draws) < 2:
        raise AttnfieldError(f"the samples of {quantity!r} must be a list of two numbers or more")
    return row(quantity, predicted, draws.mean(), sem(draws), **labels)


def checked_rows(given: Any) -> list[Row]:
    """What a measure returned, as rows of plain values."""
    found = (
        [given] if isinstance(given, Mapping) or not isinstance(given, Iterable) else list(given)
    )
    needed = {"quantity", "predicted", "measured"}
    if not found or not all(isinstance(one, Mapping) and needed <= set(one) for one in found):
        raise AttnfieldError(
            "measure must give one row or more, each with quantity, predicted and measured"
        )
    return [row(**one) for one in found]


class Measure(NamedTuple):
    """A measure with an axis label. A bare function will do where the label may be its name.

    Args:
        rows: from (model, language, tokens [windows, context]) to a `row`, or several.
        label: what it measures.
    """

    rows: MeasureFunction
    label: str


MEASURES = {
    "kernel": Measure(kernel_rows, "kernel entry"),
    "induction": Measure(induction_rows, "attention on the match"),
    "deviation": Measure(deviation_rows, "deviation energy"),
    "rollout": Measure(partial(rollout_rows, False), "centroid displacement"),
    "closure": Measure(partial(rollout_rows, True), "centroid displacement"),
}


def measure_of(given: Any) -> Measure:
    """From a built-in's name, a function or a `Measure`."""
    if isinstance(given, Measure):
        return given
    if callable(given):
        name = getattr(getattr(given, "func", given), "__name__", "value")
        return Measure(given, name.replace("_", " "))
    if not isinstance(given, str) or given not in MEASURES:
        raise AttnfieldError(
            f"measure must be one of {', '.join(MEASURES)}, or your own function, not {given!r}"
        )
    return MEASURES[given]
