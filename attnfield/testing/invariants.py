"""Laws that the estimator keeps on any model, as assertions.

Each takes a synthetic model or the `Decoder` of a pretrained one, on any device and backend, and
windows of its token ids [count, T]. They write whole matrices out, so keep the windows small.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

from attnfield.simulator.synthetic import SyntheticModel
from attnfield.theory.analysis.deviation import deviations
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.backends.reference import ReferenceBackend
from attnfield.theory.core.blocks import attentions
from attnfield.theory.core.model import Model
from attnfield.theory.core.patterns import Pattern, for_heads, head_matrix, visible
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.field.context_kernel import Expected
from attnfield.theory.field.mean_field import MeanField
from attnfield.theory.fitting.estimator import count_types, estimate
from attnfield.theory.fitting.settings import Settings

_ROUNDINGS = 64
"""That one weight passes through, at most."""


def tolerance(model: Model) -> float:
    """How far two routes to one number may differ: half the digits of the model's type.

    Args:
        model: if pretrained, it has angles and norms in float32 even when its weights are wider.
    """
    half = torch.finfo(getattr(model, "dtype", model.precision)).eps ** 0.5
    narrowest = 2 * _ROUNDINGS * torch.finfo(torch.float32).eps
    return half if isinstance(model, SyntheticModel) else max(half, narrowest)


def assert_kernel_invariants(model: Model, windows: np.ndarray, **settings: Any) -> None:
    """Every law here that needs no converged fit.

    Args:
        model: any.
        windows: [count, T].
        settings: the estimator's, such as `classes`, `rounds` and `shrinkage`.
    """
    assert_mass_is_conserved(model, windows, **settings)
    assert_rows_are_distributions(model, windows, **settings)
    assert_batching_changes_nothing(model, windows, **settings)
    assert_deviation_adds_up(model, windows, **settings)
    assert_backends_agree(model, windows, **settings)


@torch.no_grad()
def assert_mass_is_conserved(model: Model, windows: np.ndarray, **settings: Any) -> None:
    """The raw sums hold each query's mass once, however they are cut. Nothing is normalised.

    Args:
        model: any.
        windows: [count, T].
        settings: the estimator's. Only `classes` matters.
    """
    shape, tokens = model.architecture, torch.tensor(windows, device=model.device)
    types = map_tensors(count_types(model, windows, Settings(**settings)), lambda t: t.to(tokens))
    labels, sizes = types.labels(tokens, shape.causal), (types.seen, types.class_count)
    rounding = (_ROUNDINGS + tokens.shape[1]) * torch.finfo(model.precision).eps
    rounding += tokens.numel() * tokens.shape[1] * torch.finfo(torch.float64).eps  # The sums' own.
    close = partial(assert_close, rtol=rounding, atol=rounding)
    for attention in attentions(model, tokens, shape.layers):
        into = model.backend.accumulator(shape.heads, *sizes, tokens.shape[1], model.device)
        model.backend.attend_and_accumulate(attention.pattern, attention.raw_values, labels, into)
        sums, given = into.sums(torch.float64), labels.real.double().expand(shape.heads, -1, -1)
        if shape.sinks:
            given = given * _matrices(attention.pattern).sum(3).to(given)
        by_class = given.new_zeros(shape.heads, types.class_count)
        by_class.index_add_(1, labels.classes.flatten(), given.flatten(1))
        close(sums.pair.sum(2) + types.pool((sums.own + sums.start).T).T, by_class)
        close(types.pool(sums.received.T).T, sums.pair.sum(1))
        close(sums.offset.sum(1), sums.pair.sum((1, 2)))
        close(sums.start_by_position.sum(1), sums.start.sum(1))
        copies, within = types.pool(sums.copies.T).T, sums.pair.diagonal(0, 1, 2)
        alone = types.pool(torch.ones_like(types.counts)) == 1
        close(copies, within.where(alone, within.minimum(copies)))


def assert_rows_are_distributions(model: Model, windows: np.ndarray, **settings: Any) -> None:
    """Rows of K, and of Â on other text, are not negative, sum to 1 and keep to the mask.

    With sinks they sum to at most 1.

    Args:
        model: any.
        windows: [count, T].
        settings: the estimator's.
    """
    field, shape = _fit(model, windows, **settings), model.architecture
    labels, positions = field.labels(_other_text(model, windows)), torch.arange(windows.shape[1])
    for layer, fitted in field.layers.items():
        expected = _matrices(Expected(fitted.context, labels))
        for rows in (_corpus_kernels(field, layer), expected):
            totals = rows.sum(-1).clamp_min(1) if shape.sinks else rows.sum(-1)
            assert rows.min() >= 0, f"layer {layer} has a negative weight"
            _assert_near(model, totals, torch.ones_like(totals))
        lags = positions[:, None] - positions
        hidden = ~visible(lags, shape.causal, shape.sliding_windows[layer])
        assert not expected[..., hidden].any(), f"Â of layer {layer} sees through the mask"


def assert_batching_changes_nothing(
    model: Model, windows: np.ndarray, batch_tokens: int = 1, seed: int = 0, **settings: Any
) -> None:
    """Another order of the windows, in other batches, gives the same field.

    Args:
        model: any.
        windows: [count, T].
        batch_tokens: of the second fit.
        seed: of the order.
        settings: the estimator's.
    """
    shuffled = np.random.default_rng(seed).permutation(windows)
    other = _fit(model, shuffled, batch_tokens=batch_tokens, **settings)
    assert_same_field(_fit(model, windows, **settings), other, tolerance(model))


def assert_backends_agree(model: Model, windows: np.ndarray, **settings: Any) -> None:
    """The model's backend gives the field that the reference backend gives.

    Args:
        model: any.
        windows: [count, T].
        settings: the estimator's.
    """
    plain, kept_back = copy.copy(model), _other_text(model, windows).cpu().numpy()
    plain.backend = ReferenceBackend(model.device)
    one, other = (estimate(m, windows, kept_back, Settings(**settings)) for m in (model, plain))
    assert_same_field(one, other, tolerance(model))


def assert_context_kernel_averages_to_corpus_kernel(
    model: Model, windows: np.ndarray, rounds: int = 150
) -> None:
    """With a class for each type and no shrinkage, the converged Â averages back to K.

    Args:
        model: any. Its last layer is tested.
        windows: [count, T], with every pair of types many times, or the scaling is slow.
        rounds: of iterative scaling.
    """
    layer, classes = model.architecture.layers - 1, len(np.unique(windows)) + 2
    field = _fit(model, windows, rounds=rounds, shrinkage=0, layers=[layer], classes=classes)
    labels = field.labels(torch.tensor(windows, device=model.device))
    members = (labels.rows.cpu()[..., None] == torch.arange(field.types.seen)).double()
    expected = _matrices(Expected(field.layers[layer].context, labels))
    mass = torch.einsum("bis,hbij,bjt->hst", members, expected, members)
    # The scaling's own error falls only geometrically.
    allowed = max(tolerance(model), 1e-5)
    found = mass / members.sum((0, 1))[:, None]
    assert_close(found, _corpus_kernels(field, layer), rtol=allowed, atol=allowed)


@torch.no_grad()
def assert_deviation_adds_up(model: Model, windows: np.ndarray, **settings: Any) -> None:
    """On other text, routing, values and their interaction equal their definitions.

    Args:
        model: any.
        windows: [count, T].
        settings: the estimator's.
    """
    tokens, shape = _other_text(model, windows), model.architecture
    expectation = Expectation(model, _fit(model, windows, **settings), tokens)
    by_layer = list(attentions(model, tokens, shape.layers))
    for layer, terms in deviations(expectation):
        attention = by_layer[layer]
        v, v_mean = (
            for_heads(x, shape.heads) for x in (attention.values, expectation.values(layer))
        )
        real, mean = (_matrices(p).to(v) for p in (attention.pattern, expectation.pattern(layer)))
        scale = model.output_scale(layer, real @ v)
        if scale is not None:
            real, mean = real * scale[..., None], mean * scale[..., None]
        _assert_near(model, terms.routing, (real - mean) @ v_mean)
        _assert_near(model, terms.total, (real - mean) @ v_mean + real @ (v - v_mean))
        _assert_near(model, terms.interaction, (real - mean) @ (v - v_mean))


def assert_same_field(one: MeanField, other: MeanField, allowed: float) -> None:
    """Every table of two fits agrees.

    Args:
        one: a field's `mean_field`.
        other: another.
        allowed: the relative and the absolute difference, such as `tolerance(model)`.
    """
    tables: tuple[list[Tensor], list[Tensor]] = [], []
    for field, found in zip((one, other), tables, strict=True):
        map_tensors(field, partial(_collect, found))
    assert_close(*tables, rtol=allowed, atol=allowed, equal_nan=True, check_device=False)


def _collect(found: list[Tensor], table: Tensor) -> Tensor:
    found.append(table)
    return table


def _fit(model: Model, windows: np.ndarray, **settings: Any) -> MeanField:
    return estimate(model, windows, None, Settings(**settings))


def _assert_near(model: Model, found: Tensor, expected: Tensor) -> None:
    assert_close(found, expected, rtol=tolerance(model), atol=tolerance(model))


def _other_text(model: Model, windows: np.ndarray) -> Tensor:
    """The windows backwards, with a type that the fit may not have seen."""
    types = getattr(model, "types", model.architecture.vocabulary)
    ids = np.hstack([windows[:, :1], (windows[:, :0:-1] + 1) % types])
    return torch.tensor(ids, device=model.device)


def _matrices(pattern: Pattern) -> Tensor:
    """[H, B, T, T], on the CPU in float64."""
    return torch.stack([head_matrix(pattern, head) for head in range(pattern.extent.heads)])


def _corpus_kernels(field: MeanField, layer: int) -> Tensor:
    """K, [H, S, S], on the CPU in float64."""
    rows, corpus = torch.arange(field.types.seen).to(field.types.ids), field.layers[layer].corpus
    heads = range(field.architecture.heads)
    return torch.stack([corpus.matrix(h, rows, rows, field.types) for h in heads]).double().cpu()
