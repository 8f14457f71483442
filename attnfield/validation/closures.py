"""Checks of the closure. Each text holds every window of its language, in exact proportion."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Head, SyntheticModel, measure
from attnfield.theory.analysis import closure
from attnfield.theory.field.mean_field import MeanField
from attnfield.validation import kernels
from attnfield.validation.check import Check, mean_check, worst_entry

_DRAWS, _TOKENS = 24, 6000
_TOPICS, _LENGTH = ((0, 0, 1), (1, 2, 2)), 6
"""A window's tokens are rolls of one of these two dice."""


def markov_closure_checks(seed: int) -> Iterator[Check]:
    """For a Markov language the chain is the true law, so the closure has only sampling error."""
    pairs = Head(synthetic.LowRankPairs(seed=seed), synthetic.LagDecay(3), synthetic.StartSink())
    heads = [pairs, Head(synthetic.LagPeak(strength=2))]
    model = SyntheticModel(3, heads, layers=2, width=4, norm=True, mlp=1, positional=1, seed=seed)
    field = measure.fit(model, np.insert(kernels.every_window(), 0, 3, axis=1))
    transition, _, repetition = _law(field)
    expected = np.append(kernels.TRANSITION, 0)
    yield worst_entry("closure: the fitted chain", expected, np.append(transition, repetition))
    truth = measure.by_id(field, field.centroids[-1], 3)
    yield mean_check("closure: exact on Markov text", truth, _draws(model, field, seed))


def topic_closure_checks(seed: int) -> Iterator[Check]:
    """No chain holds a topic for a whole window. K still gives the mean output, but the spread
    about it is wrong, and so is the MLP's mean. Summing over the chain's windows gives the miss."""
    embeddings = np.random.default_rng(seed).standard_normal((3, 8))
    model = SyntheticModel(3, Head(), values=embeddings, mlp=1, start=False, seed=seed)
    text = np.array([*product(die, repeat=_LENGTH) for die in _TOPICS])
    field = measure.fit(model, text)
    up, down = (table.numpy() for table in model.weights[0][2:])

    def outputs(windows: np.ndarray) -> np.ndarray:
        return embeddings[windows].cumsum(1) / np.arange(1, _LENGTH + 1)[:, None]

    windows = np.array(list(product(range(3), repeat=_LENGTH)))
    chances = _chances(windows, *_law(field))
    true_means = _by_type(outputs(text), text, np.ones(len(text)))
    gaps = true_means - _by_type(outputs(windows), windows, chances)
    x = embeddings[windows] + outputs(windows) + gaps[windows]
    truth = measure.by_id(field, field.centroids[0], 3)
    miss = _by_type(x + np.maximum(x @ up, 0) @ down, windows, chances) - truth
    size = np.linalg.norm(miss)
    found = ((_draws(model, field, seed) - truth) * miss).sum((1, 2)) / size
    yield mean_check("closure: what it must miss on topics", size, found)


def _draws(model: SyntheticModel, field: MeanField, seed: int) -> np.ndarray:
    """The last block's prediction from independent draws, [draws, types, w]."""
    seeds = range(seed * _DRAWS, (seed + 1) * _DRAWS)
    found = (closure.closure_rollout(model, field, tokens=_TOKENS, seed=n)[-1] for n in seeds)
    return np.array([measure.by_id(field, table, model.types) for table in found])


def _law(field: MeanField) -> tuple[np.ndarray, np.ndarray, float]:
    """The chain's transitions and first token, in order of id, and its λ."""
    assert field.chain is not None
    classes = field.types.classes[[0, 1, 2, -1]]
    counts = field.chain.adjacent()[classes][:, classes[:-1]].numpy()
    chances = counts / counts.sum(1, keepdims=True)
    return chances[:-1], chances[-1], float(field.chain.repetition)


def _chances(
    windows: np.ndarray, transition: np.ndarray, frequencies: np.ndarray, repetition: float
) -> np.ndarray:
    """Each window's probability under the chain, whose first token has the text's frequencies."""
    one_hot = np.eye(3)[windows]
    following = transition[windows[:, :-1]] * (
        1 + repetition * one_hot.cumsum(1)[:, :-1] / frequencies
    )
    steps = (following * one_hot[:, 1:]).sum(2) / following.sum(2)
    return frequencies[windows[:, 0]] * steps.prod(1)


def _by_type(vectors: np.ndarray, windows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    members = np.eye(3)[windows] * weights[:, None, None]
    return np.einsum("bis,biw->sw", members, vectors) / members.sum((0, 1))[:, None]
