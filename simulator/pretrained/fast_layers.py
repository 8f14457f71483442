"""Faster equivalents of a decoder's linear layers and activations, for a private copy of it."""

import psutil
import torch
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from attnfield.simulator.pretrained.families import Family

_PACK_AFTER_ROWS = 2048
"""Repacking a weight pays for itself after about this many rows."""

_GELU_TANH = ("gelu", "tanh")
_FUSED = {
    activations.NewGELUActivation: _GELU_TANH,
    activations.GELUTanh: _GELU_TANH,
    activations.GELUActivation: ("gelu", "none"),
    activations.SiLUActivation: ("swish", ""),
    nn.SiLU: ("swish", ""),
    nn.ReLU: ("relu", ""),
}


def weight_of(linear: nn.Module) -> Tensor:
    """[outputs, inputs]. GPT-2 stores its weights the other way round."""
    weight: Tensor = linear.weight  # type: ignore[assignment]
    return weight.T if isinstance(linear, Conv1D) else weight


class OneDnnLinear:
    """A linear layer's `forward` through oneDNN, by the operators that torch.compile emits.

    Torch's default float32 product goes through MKL, which runs at half speed on AMD.
    """

    def __init__(self, linear: nn.Module, may_pack: bool):
        self.weight, self.bias = weight_of(linear).detach(), linear.bias
        self.may_pack, self.rows, self.activation = may_pack, 0, ("none", "")

    def __call__(self, inputs: Tensor) -> Tensor:
        self.rows += inputs.numel() // inputs.shape[-1]
        if self.may_pack and self.rows >= _PACK_AFTER_ROWS:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _PACK_AFTER_ROWS)
            self.may_pack = False
        name, algorithm = self.activation
        linear = torch.ops.mkldnn._linear_pointwise
        return linear(inputs, self.weight, self.bias, name, [], algorithm)


def _onednn_is_faster(like: Tensor) -> bool:
    if like.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if like.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return like.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def accelerate(model: nn.Module, blocks: list[nn.Module], family: Family) -> None:
    """Replace `forward` on the modules of `model`, whose hooks then still run."""
    for module in model.modules():
        if type(module) is activations.NewGELUActivation:  # Eight passes over memory, or one.
            module.forward = nn.GELU("tanh").forward  # type: ignore[method-assign]
    if not _onednn_is_faster(next(model.parameters())):
        return
    size = sum(parameter.nbytes for parameter in model.parameters())
    may_pack = size < psutil.virtual_memory().total / 8
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D):
            module.forward = OneDnnLinear(module, may_pack)
    for block in blocks if family.activated else ():
        linear, activation = map(block.get_submodule, family.activated or ())
        watched = (
            linear._forward_hooks or activation._forward_pre_hooks or activation._forward_hooks
        )
        if isinstance(linear.forward, OneDnnLinear) and type(activation) in _FUSED and not watched:
            linear.forward.activation = _FUSED[type(activation)]
            activation.forward = nn.Identity().forward
