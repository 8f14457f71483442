"""Tiles times keys and values: by `simd/product.py` on the CPU, and by torch elsewhere."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attnfield.theory import backend
from attnfield.theory.simd import product
from attnfield.theory.tiles import Span, Tile


class RightFactor:
    """Matrices [Hv, B, K, N], laid out once to be multiplied by many tiles of H heads."""

    def __init__(self, matrices: Tensor, heads: int, scale: float = 1.0, *, traced: bool = False):
        """With `traced`, products go through torch, so that gradients do."""
        self.group = heads // len(matrices)
        self.packed = backend.uses_numba(matrices.device) and not traced
        if not self.packed:
            self.matrices = (matrices * scale).repeat_interleave(self.group, dim=0)
            return
        backend.threads()
        source = matrices.detach().numpy()
        pack, self.product = product.kernels(source.dtype)
        *batch, depth, columns = source.shape
        lanes = product.panel_lanes(columns, source.itemsize)
        self.panels = matrices.new_empty(*batch, -(-columns // lanes), depth, lanes).numpy()
        pack(source, source.dtype.type(scale), self.panels)

    def multiply(self, left: Tensor, span: Span, out: Tensor) -> None:
        """out[h, b, m, n] = Σ_k left[h, b, m, k] · matrix[k, n], over as many k and n as fit."""
        if self.packed:
            left = left if left.stride(-1) == 1 else left.contiguous()
            first = span.heads.start, span.windows.start
            self.product(left.detach().numpy(), self.panels, first, self.group, out.numpy())
        else:
            right = self.matrices[span.heads, span.windows, : left.shape[-1], : out.shape[-1]]
            out.copy_(left @ right)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def mix(tiles: Iterable[Tile], values: Tensor, heads: int, *, traced: bool = False) -> Tensor:
    """Σ_j A_ij · v_j: values [Hv, B, T, d] -> outputs [H, B, T, d]."""
    _, windows, length, size = values.shape
    factor = RightFactor(values, heads, traced=traced or needs_gradient(values))
    # Stored by position, as the output projection reads it.
    outputs = values.new_empty(windows, length, heads, size).permute(2, 0, 1, 3)
    for span, weights in tiles:
        factor.multiply(weights, span, outputs[span.heads, span.windows, span.queries])
    return outputs


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[H or 1, M, K] @ [H, K, N], by the same route as the tiles."""
    (heads, depth, columns), rows = right.shape, left.shape[1]
    out = right.new_empty(rows, heads, columns).transpose(0, 1)
    span = Span(slice(0, heads), slice(0, 1), slice(0, rows), depth)
    left = left.expand(heads, -1, -1)
    RightFactor(right[:, None], heads).multiply(left[:, None], span, out[:, None])
    return out
