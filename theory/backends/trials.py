"""Small random batches on which any backend must give what the reference does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnfield.theory.backends.accumulator import Accumulator
from attnfield.theory.backends.protocol import Backend
from attnfield.theory.core.patterns import Pattern, visible
from attnfield.theory.core.softmax import Softmax
from attnfield.theory.core.type_means import WIDE_ROWS, TypeGroups, TypeMeans
from attnfield.theory.core.type_table import Labels
from attnfield.theory.field.context_kernel import ContextKernel, Expected

_TYPES, _SPARE_POSITIONS = 11, 3


@dataclass(frozen=True)
class Case:
    """A shape of work. With a `key_size` its pattern is a softmax, and without one it is Â."""

    device: torch.device
    heads: int = 1
    value_heads: int = 1
    value_size: int = 1
    value_dtype: torch.dtype = torch.float32
    key_size: int | None = None
    dtype: torch.dtype = torch.float32
    """Of the pattern's own tensors."""
    softcap: bool = False
    sinks: bool = False
    pairs: bool = True
    totals: bool = False
    by_key: bool = True
    classes: int = 5
    windows: int = 2
    length: int = 261
    """Two of the longest blocks and a ragged one."""
    sliding_window: int | None = 250

    @classmethod
    def like(cls, pattern: Pattern, values: Tensor | None) -> Case | None:
        """None for a pattern that no trial can imitate."""
        if isinstance(pattern, Softmax):
            keys = pattern.keys
            case = cls(keys.device, len(pattern.queries), len(keys), key_size=keys.shape[-1])
            flags = pattern.softcap is not None, pattern.sinks is not None
            case = replace(case, dtype=keys.dtype, softcap=flags[0], sinks=flags[1])
        elif isinstance(pattern, Expected):
            pair, sinks = pattern.kernel.pair, pattern.kernel.nowhere is not None
            case = cls(pair.device, len(pair), dtype=pair.dtype, sinks=sinks)
            case = replace(case, pairs=pair.shape[1] > 1, totals=pattern.totals is not None)
        else:
            return None
        if values is None:
            return case
        size, dtype = values.shape[-1], values.dtype
        return replace(case, value_heads=len(values), value_size=size, value_dtype=dtype)

    def draw(self) -> tuple[Pattern, Tensor, Labels]:
        """The same pattern, values and labels every time. The last window ends in padding."""
        generator, shape = torch.Generator().manual_seed(0), (self.windows, self.length)

        def vectors(heads: int, size: int, dtype: torch.dtype) -> Tensor:
            drawn = torch.randn(*shape, heads, size, generator=generator)
            return drawn.to(self.device, dtype).permute(2, 0, 1, 3)

        def weights(*sizes: int) -> Tensor:
            return torch.rand(self.heads, *sizes, generator=generator).to(self.device, self.dtype)

        rows = torch.randint(1, _TYPES, shape, generator=generator).to(self.device)
        real = torch.ones_like(rows, dtype=torch.bool)
        rows[:, 0], real[-1, self.length // 2 + 1 :] = 0, False
        labels = Labels(rows, rows % self.classes, True, True, real)
        values = vectors(self.value_heads, self.value_size, self.value_dtype)
        if self.key_size is not None:
            q, k = (vectors(n, self.key_size, self.dtype) for n in (self.heads, self.value_heads))
            scale, softcap = 2 * self.key_size**-0.5, 1.5 if self.softcap else None
            sinks = 4 * weights() if self.sinks else None
            return Softmax(q, k, scale, softcap, self.sliding_window, sinks), values, labels

        fitted = self.length + _SPARE_POSITIONS
        lags = torch.arange(fitted - 1, -fitted, -1, device=self.device)
        mask = visible(lags, True, self.sliding_window)
        kernel = ContextKernel(
            weights(self.classes, self.classes) if self.pairs else torch.ones_like(weights(1, 1)),
            weights(len(lags)) * mask,
            weights(self.classes),
            weights(self.classes),
            9 * weights(fitted) * mask[:fitted].flip(0),
            9 * weights(self.classes) if self.sinks else None,
        )
        kernel.own[:, 0] = 0  # The start's row then sums to nothing.
        return (
            Expected(kernel, labels, 1 + weights(self.length) if self.totals else None),
            values,
            labels,
        )

    def accumulator(self, backend: Backend) -> Accumulator:
        context = self.length + _SPARE_POSITIONS - 1
        return backend.accumulator(self.heads, _TYPES, self.classes, context, self.device)


type Trial = Callable[[Case, Backend], dict[str, Tensor]]


def attend(case: Case, backend: Backend) -> dict[str, Tensor]:
    pattern, values, _ = case.draw()
    return {"outputs": backend.attend(pattern, values)}


def attend_and_accumulate(case: Case, backend: Backend) -> dict[str, Tensor]:
    (pattern, values, labels), into = case.draw(), case.accumulator(backend)
    outputs = backend.attend_and_accumulate(pattern, values, labels, into)
    return {"outputs": outputs * labels.real[..., None], **into.sums(torch.float64)._asdict()}


def accumulate(case: Case, backend: Backend) -> dict[str, Tensor]:
    (pattern, _, labels), into = case.draw(), case.accumulator(backend)
    backend.accumulate(pattern, labels, into, case.by_key)
    left_out = () if case.by_key else ("offset", "received", "copies")
    return {k: v for k, v in into.sums(torch.float64)._asdict().items() if k not in left_out}


def add_means(case: Case, backend: Backend) -> dict[str, Tensor]:
    """Two batches, with rows on both sides of the wide table's end and of the table's own."""
    _, values, labels = case.draw()
    precision = torch.promote_types(values.dtype, torch.float32)
    means = TypeMeans(WIDE_ROWS + _TYPES // 3, case.value_size, precision, case.device)
    counts = labels.rows.new_zeros(WIDE_ROWS + _TYPES)
    for rows in (labels.rows, labels.rows // 2):
        groups = TypeGroups(rows + WIDE_ROWS - _TYPES // 3, counts, labels.real)
        backend.add_means(means, values[0], groups)
    return {"means": means.result()}


def disagreement(
    found: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype
) -> str | None:
    """The first table that is off by more than rounding, relative to its largest entry.

    A weight passes through at most a few hundred roundings in float32. A model of a narrower
    `dtype` may also have both factors of an output cut to its own digits, once.
    """
    rounding = 256 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for name, table in expected.items():
        allowed = rounding + (4 * torch.finfo(dtype).eps if name == "outputs" else 0)
        error, size = (found[name] - table).abs().max(), table.abs().max()
        if not error <= allowed * size:
            return f"{name} off by {float(error / size):.1e}"
    return None
