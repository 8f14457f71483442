"""Classes: each frequent type has its own, and the rest are grouped by their embeddings."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attnfield.theory.errors import AttnfieldError

DEFAULT_TABLE_BUDGET = 1.25 * 2**30
BYTES_PER_PAIR = 8
"""One float64 while fitting; afterwards a float32 for each of the two kernels."""
_SAMPLE_PER_CLASS, _ROUNDS, _CHUNK = 24, 8, 4096


def default_class_count(tokens: int, heads: int, budget: float) -> int:
    """About ten class pairs to a token, as far as `budget` bytes hold `heads` tables."""
    wanted = max(64, math.isqrt(11 * tokens))
    affordable = math.isqrt(int(budget) // (BYTES_PER_PAIR * heads))
    if affordable < 8:
        raise AttnfieldError(f"{budget:,.0f} bytes hold no useful tables for {heads} heads")
    count = min(wanted, affordable)
    return count - count % 8


def assign_classes(counts: Tensor, embeddings: Tensor, count: int, seed: int) -> Tensor:
    """A class below `count` for each token id, [V], given how often each occurs, [V]."""
    by_frequency = counts.argsort(descending=True, stable=True)
    seen = int(counts.count_nonzero())
    classes = torch.empty_like(by_frequency)
    if count >= len(counts):
        classes[by_frequency] = torch.arange(len(counts))
        return classes
    shared = max(1, count // 4)
    own = seen if seen < count else count - shared
    classes[by_frequency[:own]] = torch.arange(own)
    tail = by_frequency[own:]
    classes[tail] = own + _cluster(embeddings.detach().cpu(), tail, min(shared, count - own), seed)
    return classes


def _cluster(embeddings: Tensor, ids: Tensor, count: int, seed: int) -> Tensor:
    """k-means on centred, normalised embeddings. The first of `ids` place the centres."""
    middle = embeddings.mean(0, dtype=torch.float32)

    def directions(some: Tensor) -> Tensor:
        return normalize(embeddings[some].float() - middle, dim=1)

    def nearest(points: Tensor) -> Tensor:
        return torch.addmm(-0.5 * centres.square().sum(1), points, centres.T).argmax(1)

    sample = directions(ids[: _SAMPLE_PER_CLASS * count])
    generator = torch.Generator().manual_seed(seed)
    centres = sample[torch.randperm(len(sample), generator=generator)[:count]]
    for _ in range(_ROUNDS):
        members = nearest(sample)
        sizes = members.bincount(minlength=len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add_(0, members, sample)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return torch.cat([nearest(directions(chunk)) for chunk in ids.split(_CHUNK)])
