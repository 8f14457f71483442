"""A matrix product for Numba whose running sums stay in vector registers.

Attention multiplies many small matrices, on which torch's CPU BLAS reaches under half of the
machine's rate. LLVM will not find this blocking by itself, so the inner block is given as IR.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_HAS_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
# A block's sums take half of the 32 AVX-512 or 16 AVX2 registers. Small heads get a narrow one.
WIDE_BYTES, NARROW_BYTES = (256, 64) if _HAS_AVX512 else (64, 32)
WIDE_ROWS, NARROW_ROWS = 4, 8


def panel_lanes(columns: int, itemsize: int) -> int:
    return (NARROW_BYTES if 2 * columns * itemsize <= WIDE_BYTES else WIDE_BYTES) // itemsize


def _emit_block(
    context: Any, builder: Any, dtype: Any, width: int, height: int, arguments: Any
) -> None:
    left, panel, out, rows, depth = arguments
    scalar = context.get_value_type(dtype)
    size = dtype.bitwidth // 8
    lanes = width // size
    vector = ir.VectorType(scalar, lanes)
    first_lane = ir.VectorType(ir.IntType(32), lanes)(None)
    last_row = builder.sub(rows, rows.type(1))

    def row_pointer(matrix: Any, row: int, element: Any) -> Any:
        # Rows past the end repeat the last one, so a short block needs no code of its own.
        address, stride = cgutils.unpack_tuple(builder, matrix)
        inside = builder.icmp_signed("<", rows.type(row), rows)
        offset = builder.mul(builder.select(inside, rows.type(row), last_row), stride)
        return builder.inttoptr(builder.add(address, offset), element.as_pointer())

    sources = [row_pointer(left, row, scalar) for row in range(height)]
    sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in sources]
    lines = builder.inttoptr(panel, vector.as_pointer())
    with cgutils.for_range(builder, depth) as loop:
        line = builder.load(builder.gep(lines, [loop.index]), align=size)
        for source, total in zip(sources, sums, strict=True):
            factor = builder.load(builder.gep(source, [loop.index]))
            factor = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
            factor = builder.shuffle_vector(factor, factor, first_lane)
            term = builder.fmul(factor, line, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
    for row, total in enumerate(sums):
        builder.store(builder.load(total), row_pointer(out, row, vector), align=size)


@intrinsic
def _block(typer: Any, panels: Any, left: Any, panel: Any, out: Any, rows: Any, depth: Any) -> Any:
    """out[:rows] = left[:rows, :depth] @ panel[:depth], for as many rows as a block has or fewer.

    `left` and `out` are (address, bytes between rows) and `panel` is an address in `panels`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = builder.extract_value(
            context.make_array(panels)(context, builder, arguments[0]).shape, panels.ndim - 1
        )
        is_wide = builder.icmp_signed(
            "==", lanes, lanes.type(WIDE_BYTES * 8 // panels.dtype.bitwidth)
        )
        with builder.if_else(is_wide) as (wide, narrow):
            with wide:
                _emit_block(context, builder, panels.dtype, WIDE_BYTES, WIDE_ROWS, arguments[1:])
            with narrow:
                _emit_block(
                    context, builder, panels.dtype, NARROW_BYTES, NARROW_ROWS, arguments[1:]
                )

    return types.none(panels, left, panel, out, rows, depth), generate


@intrinsic
def _prefetch(typer: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_writing, second_level, data = flag(1), flag(2), flag(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), for_writing, second_level, data]
        )

    return types.none(address), generate


@numba.njit(inline="always")
def prefetch(row: np.ndarray) -> None:
    """Start to bring a contiguous array into the cache."""
    for offset in range(0, row.nbytes, 64):
        _prefetch(_address(row) + offset)


def _pack(matrix: np.ndarray, scale: float, panels: np.ndarray) -> None:
    """panels[h, b, p, k, c] = scale * matrix[h, b, k, p * lanes + c], zero past the last column."""
    heads, windows, depth, columns = matrix.shape
    lanes = panels.shape[4]
    for job in numba.prange(heads * windows):
        head, window = job // windows, job % windows
        for p in range(panels.shape[2]):
            source, target = matrix[head, window, :, p * lanes :], panels[head, window, p]
            filled = min(lanes, columns - p * lanes)
            target[:, filled:] = 0
            if matrix.strides[3] <= matrix.strides[2]:  # Read in the order of memory.
                for k in range(depth):
                    for c in range(filled):
                        target[k, c] = scale * source[k, c]
            else:
                for c in range(filled):
                    for k in range(depth):
                        target[k, c] = scale * source[k, c]


def _product(
    left: np.ndarray, panels: np.ndarray, first: tuple[int, int], group: int, out: np.ndarray
) -> None:
    """out[h, b] = left[h, b] @ the matrix packed at [(first[0] + h) // group, first[1] + b].

    The last axis of `left` and of `out` must be contiguous.
    """
    heads, windows, rows, depth = left.shape
    columns, lanes = out.shape[3], panels.shape[4]
    first_head, first_window = first
    line = lanes * out.itemsize
    height = WIDE_ROWS if line == WIDE_BYTES else NARROW_ROWS
    for job in numba.prange(heads * windows):
        head, window = np.int64(job) // windows, np.int64(job) % windows
        source, target = left[head, window], out[head, window]
        packed = panels[(first_head + head) // group, first_window + window]
        spill = np.empty((height, lanes), out.dtype)
        for column in range(0, columns, lanes):
            panel = _address(packed) + column // lanes * packed.strides[0]
            for row in range(0, rows, height):
                count = min(height, rows - row)
                reads = (_address(source) + row * source.strides[0], source.strides[0])
                if column + lanes <= columns:
                    corner = _address(target) + row * target.strides[0] + column * out.itemsize
                    _block(packed, reads, panel, (corner, target.strides[0]), count, depth)
                else:
                    _block(packed, reads, panel, (_address(spill), line), count, depth)
                    for r in range(count):
                        for c in range(columns - column):
                            target[row + r, column + c] = spill[r, c]


@numba.njit(inline="always")
def _address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@cache
def kernels(dtype: np.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    """`_pack` and `_product`, compiled once for arrays of any strides."""
    scalar = numba.from_dtype(dtype)
    strided, panels = scalar[:, :, :, :], scalar[:, :, :, :, ::1]
    corner = numba.typeof((0, 0))
    options = {"parallel": True, "cache": True}
    return (
        numba.njit([(strided, scalar, panels)], **options)(_pack),
        numba.njit([(strided, panels, corner, types.int64, strided)], **options)(_product),
    )
