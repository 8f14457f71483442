"""Codecs for the tables between classes, [H, C, C], which are nearly of low rank."""

from collections.abc import Callable, Iterator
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
        """With errors weighted `by_row` and `by_column`, [C]. It works a head at a time, since
        fresh memory for a whole layer costs more than the arithmetic."""
        heads, classes, _ = matrices.shape
        weights = (by_row[:, None] * by_column).float()
        whole, target, scratch = (
            matrices.new_empty(classes, classes),
            *weights.new_empty(2, classes, classes),
        )

        def factorise(matrix: Tensor) -> tuple[Tensor, ...]:
            torch.mul(cls._transform(whole.copy_(matrix)), weights, out=target)
            left, right, columns = _low_rank(target, rank, peaks, scratch)
            return left, right, columns, whole.gather(1, columns)

        left, right, columns, entries = map(
            torch.stack, zip(*map(factorise, matrices), strict=True)
        )
        # Each component adds the same error, so the large ones are held more finely.
        sizes = left.square().mean((0, 2)).sqrt().clamp_min(1e-20)
        coarseness = _FACTOR_STEP * sizes[-1] / sizes
        gaps = columns.diff(prepend=columns.new_zeros(heads, classes, 1))
        return cls(
            Rows.of((left / by_row).to(matrices), coarseness, axis=1),
            Rows.of((right / by_column).to(matrices), coarseness, axis=1),
            Bytes.of(torch.stack([gaps % 256, gaps // 256]).to(torch.uint8)),
            Rows.of(entries, torch.full((classes,), _PEAK_STEP), axis=1),
            matrices.new_ones(heads, classes),
        )

    @staticmethod
    def _transform(matrix: Tensor) -> Tensor:
        """In place."""
        raise NotImplementedError

    @staticmethod
    def _undo_transform(matrix: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self) -> Tensor:
        (heads, classes), write = self.gains.shape, self._writer()
        matrices = memory.zeros(heads, classes, classes, dtype=self.gains.dtype, device=CPU)
        for head, matrix in enumerate(matrices):
            write(head, slice(None), matrix)
        return matrices

    def in_turn(self) -> Iterator[Tensor]:
        """Each head's matrix, in memory that the next one takes over."""
        (heads, classes), write = self.gains.shape, self._writer()
        matrix = self.gains.new_empty(classes, classes)
        return (write(head, slice(None), matrix) for head in range(heads))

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


def _low_rank(target: Tensor, rank: int, peaks: int, scratch: Tensor) -> tuple[Tensor, ...]:
    """Two factors [rank, C] of `target` [C, C], and the columns [C, peaks] that they leave out.

    Each round takes a step of subspace iteration, then sets aside the worst entries of each row.
    `target` and `scratch` [C, C] are overwritten.
    """
    classes, generator = len(target), torch.Generator().manual_seed(0)
    basis = torch.randn(classes, min(classes, rank + _SPARE_RANK), generator=generator)
    columns, aside = torch.empty(classes, 0, dtype=torch.int64), target[:, :0]
    for _ in range(_ROUNDS):
        span = torch.linalg.qr(target @ basis).Q
        basis, sizes, turn = torch.linalg.svd(target.T @ span, full_matrices=False)
        left, right = turn[:rank] @ span.T * sizes[:rank, None], basis.T[:rank]
        target.scatter_(1, columns, aside)
        errors = torch.addmm(target, left.T, right, alpha=-1, out=scratch).abs_()
        columns = errors.topk(min(peaks, classes), sorted=False).indices
        aside = target.gather(1, columns)
        target.scatter_(1, columns, torch.linalg.vecdot(left.T[:, None], right.T[columns]))
    return left, right, columns.sort().values


class Weights(Factors):
    """The context kernel's W, in logarithms to base 2."""

    @classmethod
    def of(cls, weights: Tensor, counts: Tensor, rank: int = 48, peaks: int = 4) -> Weights:
        """`counts` [C] are the tokens of each class. Frequent classes are fitted best."""
        importance = counts.clamp_min(1) ** 0.25
        fitted = cls._fit(weights, rank, peaks, importance, importance)
        # A row's weight on ordinary text is kept, as it competes with the start's and its own.
        text = counts.to(weights)
        coded = torch.stack([matrix @ text for matrix in fitted.in_turn()])
        return replace(fitted, gains=ratio(weights @ text, coded))

    @staticmethod
    def _transform(matrix: Tensor) -> Tensor:
        # A weight of 0 becomes one that is small beside its row's.
        return matrix.clamp_min_((matrix.mean(1, keepdim=True) * 1e-4).clamp_min(1e-20)).log2_()

    @staticmethod
    def _undo_transform(matrix: Tensor) -> Tensor:
        return matrix.exp2_()


class _Roots(Factors):
    @staticmethod
    def _transform(matrix: Tensor) -> Tensor:
        return matrix.sqrt_()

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
    def of(cls, masses: Tensor, counts: Tensor, rank: int = 16, peaks: int = 12) -> Masses:
        """`counts` [C] are the tokens of each class. Frequent classes' rows are fitted best."""
        largest = counts.argsort(descending=True, stable=True)[:_LARGEST_CLASSES]
        block = slice(None), largest[:, None], largest
        among, evenly = Proportions.of(masses[block]), torch.ones_like(counts)
        roots = _Roots._fit(masses, rank, peaks, counts.clamp_min(1) ** 0.1, evenly)
        text, wanted = counts.to(masses), masses.sum(2)
        wanted[:, largest] -= among.decode().sum(2)
        received = text @ masses
        received[:, largest] -= text[largest] @ masses[block]

        def balance(others: Tensor, gives: Tensor, receives: Tensor) -> tuple[Tensor, Tensor]:
            others[block[1:]], by_key = 0, torch.ones_like(gives)
            for _ in range(_ROUNDS):
                given = (text * ratio(gives, others @ by_key)) @ others
                by_key = ratio(receives, given, 1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN)
            return ratio(gives, others @ by_key), by_key

        found = map(balance, roots.in_turn(), wanted.clamp_min(0), received, strict=True)
        gains, key_gains = map(torch.stack, zip(*found, strict=True))
        return cls(largest, among, replace(roots, gains=gains), key_gains)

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
