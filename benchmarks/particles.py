"""Particle layers against batched NumPy and torch, in float64: python -m benchmarks.particles

All three use the thread count that NUMBA_NUM_THREADS and OMP_NUM_THREADS set.
"""

from functools import partial
from statistics import median

import numba
import numpy as np
import torch

from attnfield.simulator.particles import trajectories, uniform_starts
from benchmarks.timing import alternate

TOKENS, STARTS, LAYERS, STEP, REPEATS = 32, 8, 300, 0.1, 5
BETAS = np.linspace(1, 9, 8)
TARGETS = {2: 6, 8: 4, 128: 2}


def with_attnfield(starts: np.ndarray, layers: int) -> np.ndarray:
    return trajectories(starts, BETAS, [layers * STEP], STEP).reshape(-1, *starts.shape[1:])


def every_system(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.tile(starts, (len(BETAS), 1, 1)), np.repeat(BETAS, len(starts))[:, None, None]


def with_numpy(starts: np.ndarray, layers: int) -> np.ndarray:
    """In place, with no pass for the largest logit, and dividing outputs rather than weights."""
    x, beta = every_system(starts)
    weights, mixed = np.empty((len(x), TOKENS, TOKENS)), np.empty_like(x)
    for _ in range(layers):
        np.matmul(x, np.multiply(beta, x.mT, order="C"), out=weights)
        weights -= beta
        np.exp(weights, out=weights)
        np.matmul(weights, x, out=mixed)
        mixed *= STEP / np.einsum("bij->bi", weights)[..., None]
        x += mixed
        x *= 1 / np.sqrt(np.einsum("bid,bid->bi", x, x))[..., None]
    return x


def with_torch(starts: np.ndarray, layers: int) -> np.ndarray:
    x, beta = map(torch.from_numpy, every_system(starts))
    for _ in range(layers):
        x = torch.baddbmm(x, torch.softmax(beta * x @ x.mT, dim=-1), x, alpha=STEP)
        x /= torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x.numpy()


def main() -> None:
    torch.set_num_threads(numba.get_num_threads())
    versions = {"attnfield": with_attnfield, "numpy": with_numpy, "torch": with_torch}
    systems = STARTS * len(BETAS)
    print(f"n = {TOKENS}, {systems} systems, {LAYERS} layers, {numba.get_num_threads()} thread(s)")
    print("Median microseconds for one layer of one system")
    print(f"{'d':>4}", *(f"{name:>10}" for name in (*versions, "speed-up", "target")))
    for dimension, target in TARGETS.items():
        starts = uniform_starts(STARTS, TOKENS, dimension)
        ours, *peers = (run(starts, 10) for run in versions.values())
        for peer in peers:
            np.testing.assert_allclose(ours, peer, rtol=0, atol=1e-10)
        runs = {name: partial(run, starts, LAYERS) for name, run in versions.items()}
        seconds = alternate(runs, REPEATS)
        costs = [median(seconds[name]) / (systems * LAYERS) * 1e6 for name in versions]
        row = (*costs, min(costs[1:]) / costs[0], target)
        print(f"{dimension:>4}", *(f"{number:>10.2f}" for number in row))


if __name__ == "__main__":
    main()
