"""What each head does on average, read from a field with no model."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfield.theory.analysis.class_masses import block_kernel, lag_masses, text_counts
from attnfield.theory.field.corpus_kernel import CorpusKernel
from attnfield.theory.field.mean_field import MeanField

LEAST_QUERIES, LEAST_MASS = 20, 5.0
"""A pair is well supported if its query occurs this often, and gives its key this much in all."""
_PAIR_TYPES = 768


class Profiles(NamedTuple):
    """Means over the fitted text's queries, each [H]."""

    start: Tensor
    itself: Tensor
    previous: Tensor
    """On the text token just before."""
    copies: Tensor
    """On other tokens of the query's own type."""
    reach: Tensor
    """The distance within which half of the mass on other text tokens lies. NaN if it has none."""


class TypePair(NamedTuple):
    """An entry of K, by rows of the type table."""

    query: int
    key: int
    attention: float
    uniform: float
    """What a head that attends evenly gives it."""


def profiles(field: MeanField, layer: int) -> Profiles:
    """Where a layer's heads put their mass.

    Args:
        field: on any device.
        layer: a fitted one.
    """
    corpus, counts = field.layers[layer].corpus, text_counts(field)
    start, itself = (
        counts / counts.sum() @ table[: len(counts)].to(counts)
        for table in (corpus.start, corpus.own)
    )
    masses, zero = lag_masses(field, layer), field.context - 1
    within = (masses[:, :zero].flip(1) + masses[:, zero + 1 :]).cumsum(1)
    reach = 1.0 + (within < within[:, -1:] / 2).sum(1)
    reach = reach.where(within[:, -1] > 0, torch.nan)
    return Profiles(start, itself, masses[:, zero - 1], copy_mass(field, corpus), reach)


def copy_mass(field: MeanField, corpus: CorpusKernel) -> Tensor:
    """The mean over queries of K[s, s] less the mass on the query itself, [H]."""
    types, counts = field.types, text_counts(field)
    rows, classes = torch.arange(types.seen), types.class_of_row[: types.seen].cpu()
    same, within = corpus.same(rows), corpus.table_diagonal().T[classes]
    by_type = same - corpus.own[rows] + (1 - same - corpus.start[rows]) * within * corpus.share
    return (counts / counts.sum() @ by_type.to(counts)).clamp_min(0)


def uniform_kernel(field: MeanField, layer: int) -> CorpusKernel:
    """Of one head that attends evenly under the layer's mask."""
    return field.controls[field.architecture.sliding_windows[layer] or 0].uniform


def strongest_pairs(field: MeanField, layer: int, count: int) -> list[list[TypePair]]:
    """For each head, the pairs of two types whose K exceeds a uniform head's by most.

    Two standard errors are taken off first. Only types with a class of their own count, since
    theirs are the entries that were measured, and a query is listed once.

    Args:
        field: on any device.
        layer: a fitted one.
        count: the most pairs for a head.
    """
    types, counts = field.types, text_counts(field)
    alone = (types.pool(torch.ones_like(counts)) == 1)[types.class_of_row[: types.seen].cpu()]
    rows = (alone & (counts >= LEAST_QUERIES)).nonzero()[:_PAIR_TYPES, 0]
    if not len(rows):
        return [[] for _ in range(field.architecture.heads)]
    queries, at = counts[rows, None].float(), rows.to(types.ids.device)
    uniform, found = uniform_kernel(field, layer).matrix(0, at, at, types).cpu(), []
    for head in range(field.architecture.heads):
        kernel = field.layers[layer].corpus.matrix(head, at, at, types).cpu()
        excess = kernel - uniform - 2 * (kernel * (1 - kernel) / queries).clamp_min(0).sqrt()
        best, keys = (excess * (kernel * queries >= LEAST_MASS)).fill_diagonal_(0).max(1)
        chosen = [(s, keys[s]) for s in best.argsort(descending=True)[:count] if best[s] > 0]
        found.append(
            [
                TypePair(int(rows[s]), int(rows[t]), float(kernel[s, t]), float(uniform[s, t]))
                for s, t in chosen
            ]
        )
    return found


def spectrum(field: MeanField, layer: int, head: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues, by falling modulus, and the singular values of K between classes of text.

    Mass on the start is left out, so the leading eigenvalue is about 1 less that mass. Singular
    values are those of p^½ K p^-½, with p the frequencies: gains in mean square over the text.

    Args:
        field: on any device.
        layer: a fitted one.
        head: of that layer.
    """
    classes = field.types.class_count
    mass, counts = block_kernel(field, layer, torch.arange(classes), classes, slice(head, head + 1))
    kernel = (mass[0, :, :-2] + mass[0, :, -2].diag())[counts > 0][:, counts > 0]
    roots = counts[counts > 0].sqrt()
    kernel = roots[:, None] * kernel / roots
    values = torch.linalg.eigvals(kernel)
    return values[values.abs().argsort(descending=True, stable=True)], torch.linalg.svdvals(kernel)
