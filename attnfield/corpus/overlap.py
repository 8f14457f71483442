"""Recognise text that was fitted, from a sketch that says too little to spell any of it out.

Whatever confirms a guess at one run of tokens lets the next token be guessed too. So the sketch
confirms no run: it answers for a quarter of the runs, and says yes to half of those that it never
met. That is a quarter of a bit for each token. A passage adds up to proof, but a token does not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

lazy from attnfield.theory.core.windows import Windows

RUN_TOKENS = 16
MOST_RUNS = 2**19
"""Fewer than a quarter of a long text's runs are sampled, so that about this many are."""
FALSE_ALARMS = 1e-4
"""The chance that each of the two tests in `overlap` finds any in text that has none."""
_HASHES = 2**64
_QUARTER = _HASHES // 4
_BATCH_TOKENS = 2**16
_TEMPLATE_WINDOWS = 0.05


@dataclass(frozen=True)
class Sketch:
    """The hashes below `limit`, cut into equal bins, with a bit for whether a run fell in each."""

    bins: np.ndarray
    """uint8, eight bins to a byte. About half are set."""
    limit: int

    @classmethod
    def of_hashes(cls, hashes: np.ndarray, limit: int = _HASHES) -> Sketch:
        """From the distinct hashes of all of a text's runs that are below `limit`."""
        limit = min(limit, _QUARTER)
        hashes = hashes[hashes < limit]
        bins = np.zeros(8 * max(1, int(len(hashes) / math.log(2) / 8)), dtype=bool)
        bins[_bin_of(hashes, limit, len(bins))] = True
        return cls(np.packbits(bins), limit)

    def answers(self, hashes: np.ndarray) -> tuple[np.ndarray, float]:
        """Whether each hash's bin is set, and the chance of that for a run that was never met."""
        bins = np.unpackbits(self.bins).view(bool)
        return bins[_bin_of(hashes, self.limit, len(bins))], float(bins.mean())


class _Runs(NamedTuple):
    """A sample of a text's runs, in the text's order."""

    hashes: np.ndarray
    places: np.ndarray
    """The position of each run's last token."""
    windows: np.ndarray
    """A hash of the window that holds that token."""


def sketch(windows: Windows) -> Sketch:
    """What `overlap` needs of a text, without its boilerplate. `windows` is [N, T] token ids."""
    limit = _limit(windows)
    runs = _sampled_runs(windows, limit)
    boilerplate = _is_boilerplate(runs, len(windows))
    # A neighbour is boilerplate but for a token or two, which other text may well share.
    beside = np.roll(boilerplate, 1) | np.roll(boilerplate, -1)
    return Sketch.of_hashes(np.unique(runs.hashes[~(boilerplate | beside)]), limit)


def overlap(sketch: Sketch, windows: Windows) -> float:
    """The estimated share of the distinct runs of `windows` [N, T] that the sketched text had.

    It is 0 unless chance cannot explain the answers, which takes about 70 fitted tokens. Long
    passages show as unbroken streaks of yes. Scattered short ones show as too many of them.
    """
    hashes = _sampled_runs(windows, min(sketch.limit, _limit(windows))).hashes
    found, chance = sketch.answers(hashes[np.sort(np.unique(hashes, return_index=True)[1])])
    if not found.any() or chance == 1:
        return 0.0
    streaks = np.diff(np.flatnonzero(np.r_[True, ~found, True])) - 1
    in_streaks = int(streaks[len(found) * chance**streaks < FALSE_ALARMS].sum())
    scattered = _beyond_chance(int(found.sum()) - in_streaks, len(found) - in_streaks, chance)
    return (in_streaks + scattered) / len(found)


def _beyond_chance(hits: int, trials: int, chance: float) -> float:
    """How many of the `hits` are real, or 0 if Chernoff's bound allows that none is."""
    if hits <= chance * trials:
        return 0.0
    outcomes = (hits, chance), (trials - hits, 1 - chance)
    surprise = sum(count * math.log(count / (p * trials)) for count, p in outcomes if count)
    return (hits - chance * trials) / (1 - chance) if surprise > -math.log(FALSE_ALARMS) else 0.0


def _is_boilerplate(runs: _Runs, window_count: int) -> np.ndarray:
    """Whether each run is part of a system prompt or a template, and not merely repeated text.

    Such a run has the same place in windows that otherwise differ, or is far commoner than most.
    """
    _, first, kind, counts = np.unique(runs.hashes, True, True, True)

    def varies(values: np.ndarray) -> np.ndarray:
        return np.bincount(kind, values != values[first][kind], len(counts)) > 0

    usual = np.median(counts) if len(counts) else 0
    common = counts > max(2 * usual, _TEMPLATE_WINDOWS * window_count)
    return (common | (varies(runs.windows) & ~varies(runs.places)))[kind]


def _limit(windows: Windows) -> int:
    return min(_QUARTER, _HASHES * MOST_RUNS // max(1, len(windows) * windows.shape[1]))


def _bin_of(hashes: np.ndarray, limit: int, bins: int) -> np.ndarray:
    """Bins keep the hashes' order, so that sketches of one text err alike, and do not add up."""
    return hashes // np.uint64(-(-limit // bins))


def _sampled_runs(windows: Windows, limit: int) -> _Runs:
    parts = [np.stack(runs)[:, runs.hashes < limit] for runs in _all_runs(windows)]
    return _Runs(*np.hstack([np.empty((3, 0), np.uint64), *parts]))


def _all_runs(windows: Windows) -> Iterator[_Runs]:
    """Runs cross windows and skip start tokens and padding, so alignment does not matter."""
    rows = max(1, _BATCH_TOKENS // windows.shape[1])
    ids = np.empty(0, np.uint64)
    for row in range(0, len(windows), rows):
        batch = np.asarray(windows[row : row + rows])[:, 1:].astype(np.int64)
        real, tokens = batch >= 0, batch.view(np.uint64)
        ids = np.concatenate([ids[1 - RUN_TOKENS :], tokens[real]])
        hashes, span = _mix(ids), 1
        while span < RUN_TOKENS:
            hashes = _mix(hashes[:-span] * np.uint64(3) + hashes[span:])
            span *= 2
        window, place = (index[len(index) - len(hashes) :] for index in real.nonzero())
        yield _Runs(hashes, place.astype(np.uint64), _mix(tokens).sum(1)[window])


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64. Saved fields depend on its output, so it must not change."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))
