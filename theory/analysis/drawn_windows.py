"""Windows drawn from a field's class chain, and probes that sample the rarer types in them.

A type that is one token in 10,000 hardly occurs in a few windows. A probe is one more token of it,
which stands in for a position of a window: it sees what came before, and nothing sees it. Its
position is drawn by the chance that its type would have come there, so that its context has the
law of that type's contexts.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.type_table import TypeTable
from attnfield.theory.field.class_chain import ClassChain

type Law = Literal["independent", "markov", "closure"]
"""Tokens by their frequencies alone, the chain over classes, or the chain with repetition."""


class Drawn(NamedTuple):
    """B windows and N probes, on the CPU. Probes are in order of window, and then of position."""

    rows: Tensor
    """[B, T], of the type table."""
    real: Tensor
    """[B, T], false past the end of a short window."""
    probe_rows: Tensor
    """[N]"""
    probe_windows: Tensor
    """[N]"""
    probe_positions: Tensor
    """[N]"""


def draw(
    chain: ClassChain, types: TypeTable, law: Law, tokens: int, probes: int, seed: int
) -> Drawn:
    """Draw windows, and probes that make the tracked types about equally frequent.

    Args:
        chain: the field's.
        types: the field's, on the CPU.
        law: how much of the chain to use.
        tokens: about how many the windows hold.
        probes: about how many.
        seed: fixes the draw.
    """
    random, first, sampler = (
        np.random.default_rng(seed),
        int(types.has_start),
        _Sampler(chain, types, law),
    )
    sizes = chain.lengths.cpu().numpy()
    mean_length = sizes @ np.arange(len(sizes)) / sizes.sum()
    lengths = _spread_draws(sizes, max(1, round(tokens / mean_length)), random)
    rows, chances = sampler.windows(len(lengths), int(lengths.max()), random)
    real = np.arange(rows.shape[1]) < lengths[:, None]

    wanted = _probes_by_type(sampler.frequencies[first : types.tracked] * real.sum(), probes)
    # In order of position, so that a type's probes cover the window evenly.
    chances = (chances * real.T[:, :, None]).reshape(real.size, -1).T.copy()
    places = [_spread_draws(chances[first + n], count, random) for n, count in enumerate(wanted)]
    probe_rows = np.repeat(first + np.arange(len(wanted)), [len(found) for found in places])
    positions, windows = np.divmod(np.concatenate(places), len(rows))
    order = np.lexsort((positions, windows))
    text = (
        np.pad(rows, ((0, 0), (first, 0))),
        np.pad(real, ((0, 0), (first, 0)), constant_values=True),
    )
    found = probe_rows[order], windows[order], first + positions[order]
    return Drawn(*map(torch.from_numpy, (*text, *found)))


class _Sampler:
    def __init__(self, chain: ClassChain, types: TypeTable, law: Law):
        counts = types.counts.double()
        counts[: int(types.has_start)] = 0
        by_class, adjacent = types.pool(counts), chain.adjacent()
        if law == "independent":
            adjacent *= 0
        # A class that only ever ended a window is followed by any.
        adjacent = adjacent.where(adjacent.sum(1, keepdim=True) > 0, by_class)
        self.transition = (adjacent / adjacent.sum(1, keepdim=True)).numpy()
        self.frequencies = (counts / counts.sum()).numpy()
        self.repetition = float(chain.repetition) if law == "closure" else 0.0
        self.pull = ratio(self.repetition * counts.sum(), by_class).numpy()
        """[C], λ / p[c]"""
        self.classes, self.tracked = types.class_of_row[: types.seen].numpy(), types.tracked
        self.shares = ratio(counts, by_class[self.classes]).numpy()
        self.by_class = np.argsort(self.classes, kind="stable")
        self.running = counts.numpy()[self.by_class].cumsum()
        self.sizes = by_class.numpy()

    def windows(
        self, count: int, length: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows [B, length], and the chance of each tracked type at each place, [length, B, F]."""
        rows, each = np.zeros((count, length), np.int64), np.arange(count)
        chances = np.empty((length, count, self.tracked), np.float32)
        had_class, had_type = (
            np.zeros((count, len(self.sizes))),
            np.zeros((count, self.tracked + 1)),
        )
        last, tracked = np.full(count, len(self.sizes) - 1), self.classes[: self.tracked]
        offsets = self.sizes.cumsum() - self.sizes
        for i in range(length):
            following, pulled = self.transition[last], had_class * self.pull
            running = (following * (1 + pulled)).cumsum(1)
            within = self.shares[: self.tracked] + had_type[:, :-1] * self.pull[tracked]
            chances[i] = following[:, tracked] * within / running[:, -1:]
            for_class, for_repeat, for_type = random.random((3, count))
            last = (running <= for_class[:, None] * running[:, -1:]).sum(1)
            place = offsets[last] + for_type * self.sizes[last]
            rows[:, i] = self.by_class[np.searchsorted(self.running, place, side="right")]
            again = np.flatnonzero(for_repeat * (1 + pulled[each, last]) > 1)
            if len(again):
                earlier = (self.classes[rows[again, :i]] == last[again, None]).cumsum(1)
                chosen = (earlier <= for_type[again, None] * earlier[:, -1:]).sum(1)
                rows[again, i] = rows[again, chosen]
            had_class[each, last] += 1
            had_type[each, np.minimum(rows[:, i], self.tracked)] += 1
        return rows, chances


def _spread_draws(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` indices by `weights`, one from each equal slice of their sum. None if that is 0."""
    running = weights.cumsum(dtype=np.float64)
    places = (np.arange(count) + random.random(count)) / max(1, count) * running[-1]
    return np.searchsorted(running, places, side="right")[places < running[-1]]


def _probes_by_type(expected: np.ndarray, probes: int) -> np.ndarray:
    """Fill the types up to one level, from how often the windows are `expected` to hold each."""
    ordered = np.sort(expected)
    level = ((probes + ordered.cumsum()) / np.arange(1, len(ordered) + 1)).min()
    # Even a frequent type may be missing from a few windows.
    return np.maximum(np.round(level - expected), probes > 0).astype(np.int64)
