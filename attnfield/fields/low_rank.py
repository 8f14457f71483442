"""Codecs for the tables between classes, [H, C, C], which are nearly of low rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from attnfield.fields.codecs import CPU, Bytes, Fill, Proportions, Rows
from attnfield.theory.core import memory
from attnfield.theory.core.ratio import ratio

_FACTOR_STEP, _PEAK_STEP = 0.3, 0.1
_ROUNDS, _SPARE_RANK = 3, 8
_LARGEST_CLASSES, _MOST_GAIN = 128, 4


@dataclass(frozen=True)
class Factors:
    """Matrices [H, C, C] as leftᵀ · right, but for a few entries of each row that stand out.

    That holds after a transform, which a subclass gives. Each row is then scaled by its gain.
    """

    left: Rows
    """[H, rank, C]"""
    right: Rows
    """[H, rank, C]"""
    gaps: Bytes
    """[2, H, C, peaks], the low and high bytes of the step from each entry's column to the next."""
    peaks: Rows
    """[H, C, peaks], the entries."""
    gains: Tensor
    """[H, C]"""

    @classmethod
    def _fit(
        cls, matrices: Tensor, rank: int, peaks: int, by_row: Tensor, by_column: Tensor
    ) -> Self:
        """Of transformed `matrices`, with errors weighted `by_row` and `by_column`, [C]."""
        heads, classes, _ = matrices.shape
        weights = by_row[:, None] * by_column
        found = (_low_rank(matrix.float() * weights, rank, peaks) for matrix in matrices)
        left, right, columns = (torch.stack(parts) for parts in zip(*found, strict=True))
        # Each component adds the same error, so the large ones are held more finely.
        sizes = left.square().mean((0, 2)).sqrt().clamp_min(1e-20)
        coarseness = _FACTOR_STEP * sizes[-1] / sizes
        columns = columns.sort().values
        gaps = columns.diff(prepend=columns.new_zeros(heads, classes, 1))
        return cls(
            Rows.of((left / by_row).to(matrices), coarseness, axis=1),
            Rows.of((right / by_column).to(matrices), coarseness, axis=1),
            Bytes.of(torch.stack([gaps % 256, gaps // 256]).to(torch.uint8)),
            Rows.of(matrices.gather(2, columns), torch.full((classes,), _PEAK_STEP), axis=1),
            matrices.new_ones(heads, classes),
        )

    @staticmethod
    def _undo_transform(matrix: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self) -> Tensor:
        (heads, classes), write = self.gains.shape, self._writer()
        matrices = memory.zeros(heads, classes, classes, dtype=self.gains.dtype, device=CPU)
        for head, matrix in enumerate(matrices):
            write(head, slice(None), matrix)
        return matrices

    def filler(self) -> tuple[Tensor, Fill]:
        """The matrices with nothing in them, and the call that fills some rows of each."""
        (heads, classes), write = self.gains.shape, self._writer()
        matrices = self.gains.new_empty(heads, classes, classes)

        def fill(wanted: Tensor) -> None:
            rows = matrices.new_empty(len(wanted), classes)
            for head, matrix in enumerate(matrices):
                matrix.index_copy_(0, wanted, write(head, wanted, rows))

        return matrices, fill

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Decoded: left and right, and the peaks' columns and entries."""
        low, high = self.gaps.decode().long()
        columns = (low + 256 * high).cumsum(2)
        return self.left.decode(), self.right.decode(), columns, self.peaks.decode()

    def _writer(self) -> Callable[[int, Tensor | slice, Tensor], Tensor]:
        left, right, columns, peaks = self.parts()

        def write(head: int, rows: Tensor | slice, out: Tensor) -> Tensor:
            torch.mm(left[head].T[rows], right[head], out=out)
            out.scatter_(1, columns[head, rows], peaks[head, rows])
            return self._undo_transform(out).mul_(self.gains[head, rows, None])

        return write


def _low_rank(target: Tensor, rank: int, peaks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two factors [rank, C] of `target` [C, C], and the columns [C, peaks] that they leave out.

    Each round takes a step of subspace iteration, then sets aside the worst entries of each row.
    """
    classes, smooth = len(target), target
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(classes, min(classes, rank + _SPARE_RANK), generator=generator)
    for _ in range(_ROUNDS):
        span = torch.linalg.qr(smooth @ basis).Q
        basis, sizes, turn = torch.linalg.svd(smooth.T @ span, full_matrices=False)
        left, right = turn[:rank] @ span.T * sizes[:rank, None], basis.T[:rank]
        fitted = left.T @ right
        columns = (target - fitted).abs_().topk(min(peaks, classes), sorted=False).indices
        smooth = target.scatter(1, columns, fitted.gather(1, columns))
    return left, right, columns


class Weights(Factors):
    """The context kernel's W, in logarithms to base 2."""

    @classmethod
    def of(cls, weights: Tensor, counts: Tensor, rank: int = 48, peaks: int = 4) -> "Weights":
        """`counts` [C] are the tokens of each class. Frequent classes are fitted best."""
        # A weight of 0 becomes one that is small beside its row's.
        floor = (weights.mean(2, keepdim=True) * 1e-4).clamp_min(1e-20)
        importance = counts.clamp_min(1) ** 0.25
        fitted = cls._fit(weights.maximum(floor).log2_(), rank, peaks, importance, importance)
        # A row's weight on ordinary text is kept, as it competes with the start's and its own.
        text = counts.to(weights)
        return replace(fitted, gains=ratio(weights @ text, fitted.decode() @ text))

    @staticmethod
    def _undo_transform(matrix: Tensor) -> Tensor:
        return matrix.exp2_()


class _Roots(Factors):
    @staticmethod
    def _undo_transform(matrix: Tensor) -> Tensor:
        return matrix.clamp_min_(0).square_()


@dataclass(frozen=True)
class Masses:
    """A table of mass between classes, [H, C, C]. It keeps what each class gives and receives.

    The entries among the largest classes are so well measured that a low rank would show.
    """

    largest: Tensor
    """[Q], those classes."""
    among_largest: Proportions
    """[H, Q, Q]"""
    roots: _Roots
    """For the other entries."""
    key_gains: Tensor
    """[H, C], by which those are scaled, so that each class receives what it did."""

    @classmethod
    def of(cls, masses: Tensor, counts: Tensor, rank: int = 16, peaks: int = 12) -> "Masses":
        """`counts` [C] are the tokens of each class. Frequent classes' rows are fitted best."""
        largest = counts.argsort(descending=True, stable=True)[:_LARGEST_CLASSES]
        block = slice(None), largest[:, None], largest
        among, evenly = Proportions.of(masses[block]), torch.ones_like(counts)
        roots = _Roots._fit(masses.sqrt(), rank, peaks, counts.clamp_min(1) ** 0.1, evenly)
        others, wanted = roots.decode(), masses.sum(2)
        others[block] = 0
        wanted[:, largest] -= among.decode().sum(2)
        text, key_gains = counts.to(masses), torch.ones_like(wanted)
        received = text @ masses
        received[:, largest] -= text[largest] @ masses[block]

        def query_gains() -> Tensor:
            return ratio(wanted.clamp_min(0), (others @ key_gains[..., None])[..., 0])

        for _ in range(_ROUNDS):
            given = ((text * query_gains())[:, None] @ others)[:, 0]
            key_gains = ratio(received, given, 1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN)
        return cls(largest, among, replace(roots, gains=query_gains()), key_gains)

    def decode(self) -> Tensor:
        (heads, classes), reader = self.key_gains.shape, MassReader(self)
        masses = memory.zeros(heads, classes, classes, dtype=self.key_gains.dtype, device=CPU)
        for head, table in enumerate(masses):
            reader.rows(head, slice(None), table)
        return masses


class MassReader:
    """Gives parts of the table that `code` holds, without making the whole."""

    def __init__(self, code: Masses):
        left, right, self._columns, peaks = code.roots.parts()
        # The roots of the gains go into the factors, which spares two passes over each table.
        by_row, by_key = code.roots.gains.sqrt()[..., None], code.key_gains.sqrt()[:, None]
        self._left, self._right = left.mT * by_row, right * by_key
        self._peaks = peaks * by_row * by_key.take_along_dim(self._columns, 2)
        self._largest, self._among = code.largest, code.among_largest.decode()
        self._rank_of_class = torch.full((left.shape[2],), -1, device=CPU)
        self._rank_of_class[code.largest] = torch.arange(len(code.largest), device=CPU)

    def rows(self, head: int, classes: Tensor | slice, out: Tensor | None = None) -> Tensor:
        """table[head, classes], [N, C]"""
        roots = torch.mm(self._left[head, classes], self._right[head], out=out)
        roots.scatter_(1, self._columns[head, classes], self._peaks[head, classes])
        masses, ranks = roots.relu_().square_(), self._rank_of_class[classes]
        large = (ranks >= 0).nonzero()
        masses[large, self._largest] = self._among[head, ranks[large[:, 0]]]
        return masses

    def diagonal(self) -> Tensor:
        """[H, C]"""
        is_own = self._columns == torch.arange(self._left.shape[1], device=CPU)[:, None]
        smooth = torch.linalg.vecdot(self._left, self._right.mT)
        masses = (self._peaks * is_own).sum(2).where(is_own.any(2), smooth).relu_().square_()
        return masses.index_copy_(1, self._largest, self._among.diagonal(0, 1, 2))
