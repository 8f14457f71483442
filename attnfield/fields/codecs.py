"""Ways to hold a tensor approximately in fewer bytes. Each is a dataclass of tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
lazy import pyarrow

from attnfield.theory.core import memory
from attnfield.theory.core.ratio import ratio

type Fill = Callable[[Tensor], None]

CPU = torch.device("cpu")
_ZERO = 8
"""The code of a level of 0. The usual levels around it then differ in their low four bits alone."""
_FINEST_STEP, _SMALL = 1 / 32, 0.002


@dataclass(frozen=True)
class Bytes:
    """A uint8 tensor, exactly, in one Zstandard frame: all low half-bytes, then all high ones.

    Zstandard spends at least a bit on a byte, so each byte holds a half-byte from both halves of
    the tensor.
    """

    frame: Tensor
    shape: Tensor

    @classmethod
    def of(cls, codes: Tensor) -> Bytes:
        planes = _exchange_halves(np.pad(codes.flatten().numpy(), (0, codes.numel() % 2)))
        frame = np.frombuffer(pyarrow.compress(planes.data, "zstd"), np.uint8)
        return cls(torch.tensor(frame), torch.tensor(codes.shape))

    def decode(self) -> Tensor:
        shape = self.shape.tolist()
        count = math.prod(shape)
        planes = pyarrow.decompress(self.frame.numpy().data, count + count % 2, "zstd")
        codes = _exchange_halves(np.frombuffer(planes, np.uint8))
        return torch.from_numpy(codes)[:count].view(shape)


def _exchange_halves(codes: np.ndarray) -> np.ndarray:
    """Swap the first half's high half-bytes with the second half's low ones, in place."""
    first, second = codes.reshape(2, -1)
    for some in memory.cache_sized(len(first), 8, CPU):
        differ = (first[some] // 16 ^ second[some]) & 15
        second[some] ^= differ
        first[some] ^= differ * 16
    return codes


def _as_bytes(levels: Tensor) -> Bytes:
    return Bytes.of(levels.to(torch.int8).view(torch.uint8) + _ZERO)


def _as_levels(codes: Bytes) -> Tensor:
    return codes.decode().sub_(_ZERO).view(torch.int8)


@dataclass(frozen=True)
class Rows:
    """x[r, n] ≈ centre[n] + spread[n] · steps[r] · level[r, n], after some rows that are exact."""

    like: Tensor
    """Empty, with the tensor's type and shape but for a 0 on the axis of its rows."""
    exact: Tensor
    levels: Bytes
    steps: Tensor
    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, tensor: Tensor, coarseness: Tensor, axis: int = 0) -> Rows:
        """`coarseness` [rows] is each row's step over its own size, so that the error's share of
        its variance is coarseness² / 12. Leading rows with 0 are exact."""
        rows, first = tensor.movedim(axis, 0).flatten(1), int((coarseness == 0).sum())
        rest, coarseness = rows[first:], coarseness[first:].clamp_min(_FINEST_STEP)
        sample = rest[:: 1 + len(rest) // 2048].float()
        centre = sample.mean(0)
        # A row of large numbers must not decide the scale of the columns.
        spread = torch.nn.functional.normalize(sample - centre, dim=1).square().mean(0).sqrt()
        spread = spread.clamp_min(1e-3 * float(spread.max()) or 1.0)
        parts = (
            _quantise((rest[some].float() - centre) / spread, coarseness[some])
            for some in memory.cache_sized(len(rest), rows[0].nbytes, CPU)
        )
        levels, steps = (torch.cat(part) for part in zip(*parts, strict=True))
        like = tensor.narrow(axis, 0, 0).clone()
        return cls(like, rows[:first].clone(), _as_bytes(levels), steps, centre, spread)

    def decode(self) -> Tensor:
        like, first, levels = self.like, len(self.exact), _as_levels(self.levels)
        rows = memory.zeros(first + len(levels), len(self.centre), dtype=like.dtype, device=CPU)
        rows[:first] = self.exact
        for some in memory.cache_sized(len(levels), 4 * rows[0].nbytes, CPU):
            self._scale(rows[first:][some].copy_(levels[some]), some)
        axis = like.shape.index(0)
        return rows.view(-1, *like.movedim(axis, 0).shape[1:]).movedim(0, axis).contiguous()

    def filler(self) -> tuple[Tensor, Fill]:
        """The tensor with nothing in it, and the call that fills some rows of its first axis."""
        first, levels = len(self.exact), _as_levels(self.levels)
        rows = self.like.new_empty(first + len(levels), len(self.centre))
        rows[:first] = self.exact

        def fill(wanted: Tensor) -> None:
            some = wanted[wanted >= first] - first
            rows[first:].index_copy_(0, some, self._scale(levels[some].to(rows), some))

        return rows.view(-1, *self.like.shape[1:]), fill

    def _scale(self, levels: Tensor, some: Tensor | slice) -> Tensor:
        return torch.addcmul(
            self.centre, levels.mul_(self.steps[some, None]), self.spread, out=levels
        )


def _quantise(rows: Tensor, coarseness: Tensor) -> tuple[Tensor, Tensor]:
    """The levels of `rows` [R, N], and each row's step."""
    squares = rows.square()
    steps = torch.maximum(squares.mean(1).sqrt() * coarseness, squares.amax(1).sqrt() / 127)
    levels = (rows / steps.clamp_min(torch.finfo(rows.dtype).tiny)[:, None]).round_()
    # Attention averages noise away but not a bias, so each row keeps its length along itself.
    steps = ratio(squares.sum(1), (levels * rows).sum(1))
    return levels.to(torch.int8), steps


@dataclass(frozen=True)
class Proportions:
    """Numbers from 0 to 1 as sin²(code · π / 510). The levels are closest near both ends."""

    like: Tensor
    """Empty, of the tensor's type."""
    codes: Bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Proportions:
        codes = (tensor.clamp(0, 1).sqrt().asin() * (510 / math.pi)).round().to(torch.uint8)
        return cls(tensor.new_empty(0), Bytes.of(codes))

    def decode(self) -> Tensor:
        return (self.codes.decode().to(self.like.dtype) * (math.pi / 510)).sin_().square_()


@dataclass(frozen=True)
class Signed:
    """Numbers of either sign as 0.002 · sinh(step · level). Large ones have equal precision."""

    step: Tensor
    levels: Bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Signed:
        stretched = (tensor / _SMALL).asinh()
        step = (stretched.abs().max() / 127).clamp_min(0.01)
        return cls(step, _as_bytes((stretched / step).round()))

    def decode(self) -> Tensor:
        return (_as_levels(self.levels) * self.step).sinh_().mul_(_SMALL)
