"""Theory against simulation, as tables with `predicted`, `measured` and `standard_error`.

The figures draw these, and the checks judge them. `samples` is the number of independent draws
behind a standard error.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Estimate, Head, Markov, Zipf
from attnfield.theory import closed_forms

TYPES = 6
CALIBRATION_SHARDS, REPEATS = 64, 16


def planted_head(seed: int) -> Head:
    """Asymmetric pair affinities, a lag profile with a peak, and a sink that depends on type."""
    return Head(
        synthetic.LowRankPairs(rank=3, seed=seed, strength=0.7),
        synthetic.LagDecay(scale=6),
        synthetic.LagPeak(lag=1),
        synthetic.StartSink(np.linspace(0, 1, TYPES)),
    )


def planted_language(seed: int) -> Markov:
    """No transition is so rare that a mean over shards would be far from normal."""
    return Markov(0.7 * Markov.random(TYPES, seed).transition + 0.3 / TYPES)


def independent_case(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies, and pair weights mild enough for 16 keys to be in the 1/m regime."""
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, (TYPES, TYPES))
    return Zipf(TYPES, 0.5).frequencies, weights


def kernel_entries(seed: int = 0, start: bool = True) -> pd.DataFrame:
    """The exact kernel of a planted head over a Markov language, by `query` and `key`."""
    case = planted_language(seed).transition, *planted_head(seed).weights(TYPES, 16, start)
    query, key = np.indices((TYPES, TYPES))
    found = synthetic.simulate_kernel(*case, seed=seed)
    return _table(closed_forms.exact_kernel(*case), found, query=query, key=key)


def convergence(seed: int = 0) -> pd.DataFrame:
    """The kernel's root-mean-square error by `windows`, and the standard error that predicts it."""
    case = planted_language(seed).transition, *planted_head(seed).weights(TYPES, 12)
    sizes, truth = np.array([32, 128, 512, 2048]), closed_forms.exact_kernel(*case)
    pilot_size, pilot_seed, *seeds = 4096, *np.random.default_rng(seed).integers(2**32, size=5)
    pilot = synthetic.simulate_kernel(
        *case, windows=pilot_size, shards=CALIBRATION_SHARDS, seed=pilot_seed
    )
    scaling = (sizes / pilot_size) ** closed_forms.ESTIMATION_RATE
    errors = [
        synthetic.simulate_kernel_errors(*case, truth=truth, windows=n, repeats=REPEATS, seed=s)
        for n, s in zip(sizes, seeds, strict=True)
    ]
    squares = np.square(errors).mean((2, 3))
    rms = np.sqrt(squares.mean(1))
    found = Estimate(rms, squares.std(1, ddof=1) / (2 * rms * REPEATS**0.5), REPEATS)
    return _table(np.sqrt(np.mean(pilot.standard_error**2)) * scaling, found, windows=sizes)


def fluctuation(seed: int = 0) -> pd.DataFrame:
    """The variance of a head's output, by its number of `keys` and the `query` type."""
    keys = np.array([16, 32, 64, 128])
    case = *independent_case(seed), np.eye(TYPES), keys
    found = synthetic.simulate_fluctuation_variance(*case, seed=seed)
    predicted = closed_forms.fluctuation_variance(*case)
    return _table(predicted, found, keys=keys[:, None], query=np.arange(TYPES))


def planted_induction(seed: int = 0) -> pd.DataFrame:
    """The size of the routing deviation by the match's `gain`. It is exact, so its error is 0."""
    gains = np.linspace(0, 8, 17)
    target, *others = np.random.default_rng(seed).standard_normal((12, 4))
    predicted = closed_forms.induction_deviation(gains, target, others)
    measured = synthetic.simulate_induction_deviation(gains, target, others, seed=seed)
    # The component along the predicted direction keeps the sign, which a norm would lose.
    direction = predicted[-1] / np.linalg.norm(predicted[-1])
    return _table(predicted @ direction, Estimate(measured @ direction, 0 * gains, 1), gain=gains)


def _table(predicted: ArrayLike, found: Estimate, **labels: ArrayLike) -> pd.DataFrame:
    columns = labels | {
        "predicted": predicted,
        "measured": found.value,
        "standard_error": found.standard_error,
        "samples": found.samples,
    }
    shape = found.value.shape
    return pd.DataFrame({name: np.broadcast_to(c, shape).ravel() for name, c in columns.items()})
