"""Faster equivalents of a decoder's linear layers and activations."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import linear as default_linear
from transformers import activations
from transformers.pytorch_utils import Conv1D

from attnfield.simulator.pretrained.borrowing import Override
from attnfield.simulator.pretrained.fast_gelu import gelu_tanh
from attnfield.simulator.pretrained.structure import is_hooked, is_patched, own_forward

_PACK_AFTER_ROWS = 2048
"""Repacking a weight pays for itself after about this many rows."""
_AVX2_ROWS = 256

_GELU_TANH = ("gelu", "tanh")
_FUSED = {
    activations.NewGELUActivation: _GELU_TANH,
    activations.GELUTanh: _GELU_TANH,
    activations.GELUActivation: ("gelu", "none"),
    activations.SiLUActivation: ("swish", ""),
    nn.SiLU: ("swish", ""),
    nn.ReLU: ("relu", ""),
}
_LINEAR_FILES: dict[type, str] = {kind: inspect.getfile(kind) for kind in (nn.Linear, Conv1D)}
_ACTIVATED = ("gate_proj", "c_fc", "dense_h_to_4h", "fc_in", "fc1")
_ACTIVATIONS = ("act_fn", "act", "activation_fn")
"""Siblings with these names are fused. If that is wrong for a model, its self-check undoes it."""


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its `forward` is just the product with its weight, and its bias."""
    if type(module) not in _LINEAR_FILES or is_patched(module):
        return False
    code = getattr(type(module).forward, "__code__", None)  # The class may have been patched.
    as_written = code is not None and code.co_filename == _LINEAR_FILES[type(module)]
    return as_written and type(module.weight) in (nn.Parameter, Tensor)


def weight_of(linear: nn.Module) -> Tensor:
    """[outputs, inputs]. GPT-2 stores its weights the other way round."""
    weight: Tensor = linear.weight  # type: ignore[assignment]
    return weight.T if isinstance(linear, Conv1D) else weight


class _FrozenLinear(torch.autograd.Function):
    """oneDNN both ways, with a gradient for the inputs alone."""

    @staticmethod
    def forward(context, inputs, weight, bias):  # type: ignore[no-untyped-def]
        context.weight = weight
        outputs = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs.detach()  # It is a view, which the model could not edit in place.

    @staticmethod
    def backward(context, gradient):  # type: ignore[no-untyped-def]
        return _FrozenLinear.apply(gradient.contiguous(), context.weight.T, None), None, None


class FastLinear:
    """A linear layer's `forward`: below `row_limit`, by the oneDNN operators of torch.compile."""

    def __init__(self, linear: nn.Module, row_limit: float, may_pack: bool):
        self.linear, self.row_limit, self.may_pack = linear, row_limit, may_pack
        self.rows, self.packed = 0, None
        self.activation, self.unfused = ("none", ""), _unchanged

    def __call__(self, inputs: Tensor) -> Tensor:
        # Read at each call, since offloading and hooks replace them.
        weight, bias = weight_of(self.linear), cast(Tensor | None, self.linear.bias)
        rows = inputs.numel() // inputs.shape[-1]
        usual = inputs.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
        if not (usual and 0 < rows < self.row_limit):
            return self.unfused(default_linear(inputs, weight, bias))
        if torch.is_grad_enabled() and inputs.requires_grad:
            return self.unfused(_FrozenLinear.apply(inputs, weight, bias))
        self.rows += rows
        if self.may_pack and self.packed is None and self.rows >= _PACK_AFTER_ROWS:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACK_AFTER_ROWS)
        name, algorithm = self.activation
        weight = weight if self.packed is None else self.packed
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, name, [], algorithm)


def _unchanged(inputs: Tensor) -> Tensor:
    return inputs


@cache
def _private_operators_work() -> bool:
    """They are no part of torch's public interface, so a later version may drop or change them."""
    try:
        torch.ops.mkldnn._is_mkldnn_bf16_supported()
        weight = torch.eye(2, dtype=torch.float32, device="cpu")
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACK_AFTER_ROWS)
        found = torch.ops.mkldnn._linear_pointwise(1 - 2 * weight, packed, None, "relu", [], "")
        return torch.equal(found, 1 - weight)
    except AttributeError, RuntimeError, TypeError:
        return False


def _onednn_row_limit(dtype: torch.dtype) -> float:
    """Below this many rows, oneDNN is faster than torch's default product.

    That is MKL, which leaves AVX-512 unused on AMD. With only AVX2, MKL wins on all but a few rows.
    """
    if not (torch.backends.mkldnn.is_available() and _private_operators_work()):
        return 0
    if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return math.inf
    limits = {"AVX512": math.inf, "AVX2": _AVX2_ROWS} if dtype == torch.float32 else {}
    return limits.get(torch.backends.cpu.get_cpu_capability(), 0)


def may_pack(model: nn.Module) -> bool:
    """Whether there is room for a second copy of the weights."""
    return sum(part.nbytes for part in model.parameters()) < psutil.virtual_memory().total / 8


def product(weight: Tensor, bias: Tensor | None, pack: bool) -> Callable[[Tensor], Tensor]:
    """x·weightᵀ + bias by the faster kernel, for a `weight` [outputs, inputs] of no module."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return _products([linear], weight.device, weight.dtype, pack).get(linear, linear)


def faster_products(
    modules: list[nn.Module], device: torch.device, dtype: torch.dtype, pack: bool
) -> list[Override]:
    """The same product by a faster kernel, for the plain linear layers. Hooks still run."""
    return as_overrides(_products(modules, device, dtype, pack))


def faster_block(
    modules: list[nn.Module], device: torch.device, dtype: torch.dtype, pack: bool
) -> list[Override]:
    """`faster_products`, with activations fused into them or else replaced by faster ones."""
    products = _products(modules, device, dtype, pack)
    gelus = (m for m in modules if _FUSED.get(type(m)) == _GELU_TANH and not is_patched(m))
    forwards: dict[nn.Module, Any] = {**products, **dict.fromkeys(gelus, gelu_tanh)}
    for module in modules:
        parts = module._modules
        linear = next((parts[name] for name in _ACTIVATED if name in parts), None)
        activation = next((parts[name] for name in _ACTIVATIONS if name in parts), None)
        if linear not in products or activation is None or type(activation) not in _FUSED:
            continue
        fused, watched = products[linear], is_hooked(linear) or is_hooked(activation)
        if fused.row_limit == math.inf and not (
            watched or any(map(is_patched, (activation, module)))
        ):
            fused.activation = _FUSED[type(activation)]
            fused.unfused = forwards.get(activation, getattr(activation, own_forward(activation)))
            forwards[activation] = _unchanged
    return as_overrides(forwards)


def _products(
    modules: list[nn.Module], device: torch.device, dtype: torch.dtype, pack: bool
) -> dict[nn.Module, FastLinear]:
    row_limit = _onednn_row_limit(dtype) if device.type == "cpu" else 0
    plain = filter(is_plain_linear, modules if row_limit else ())
    return {m: FastLinear(m, row_limit, pack and row_limit == math.inf) for m in plain}


def as_overrides(forwards: Mapping[nn.Module, Any]) -> list[Override]:
    return [(vars(module), own_forward(module), forward) for module, forward in forwards.items()]
