"""Finding the parts of a transformers model by what they are, with no table of families."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
lazy from accelerate.utils import align_module_device

from attnfield.theory.core.errors import AttnfieldError

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers, such as those of PEFT and torch.compile."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise AttnfieldError(f"a {type(model).__name__} holds no transformers model")


def _lists(module: nn.Module) -> Iterator[tuple[nn.Module, nn.ModuleList]]:
    for child in module.children():
        yield from [(module, child)] if isinstance(child, nn.ModuleList) else _lists(child)


def _stack(model: nn.Module) -> tuple[nn.Module, nn.ModuleList]:
    found = list(_lists(unwrapped(model).get_decoder())) or list(_lists(model))
    if not found:
        raise AttnfieldError(f"a {type(unwrapped(model)).__name__} has no list of blocks")
    if len(found) == 1:
        return found[0]
    return max(found, key=lambda pair: sum(part.numel() for part in pair[1].parameters()))


def decoder_of(model: nn.Module) -> nn.Module:
    """The module that embeds the tokens and runs the blocks."""
    holder = _stack(model)[0]
    if isinstance(holder, PreTrainedModel):
        return holder
    around = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(module for module in reversed(around) if holder in module.modules())


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The decoder's list of blocks."""
    return _stack(model)[1]


def block_kinds(model: nn.Module) -> list[list[Any]]:
    """For each block, its modules' classes and settings, and what the config lists for it."""
    blocks, config = blocks_of(model), unwrapped(model).config.get_text_config()
    by_layer = [
        listed
        for listed in vars(config).values()
        if isinstance(listed, list | tuple) and len(listed) == len(blocks)
    ]

    def settings(module: nn.Module) -> dict[str, Any]:
        items = vars(module).items()
        return {k: v for k, v in items if isinstance(v, float | int | str) and k != "layer_idx"}

    return [
        [[listed[layer] for listed in by_layer], [(type(m), settings(m)) for m in block.modules()]]
        for layer, block in enumerate(blocks)
    ]


def context_limit(config: PreTrainedConfig) -> int | None:
    """The longest window, if there is a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "dynamic":  # It stretches only beyond the stated limit.
        limit = int(limit * (rope.get("factor") or 1))
    # Â's mask depends on distance alone, so it cannot describe the border between two chunks.
    chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    limits = [limit, config.attention_chunk_size if chunked else None]
    return min(filter(None, limits), default=None)


def own_forward(module: nn.Module) -> str:
    """The name of the attribute that does the module's work, inside accelerate's wrapper if any."""
    forward = vars(module).get("forward")
    wrapped = isinstance(forward, partial) and forward.func.__module__.startswith("accelerate.")
    return "_old_forward" if wrapped else "forward"


def is_patched(module: nn.Module) -> bool:
    """Whether this very module has been given another `forward`, compiled or not."""
    forward = getattr(module, own_forward(module))
    by_class = getattr(forward, "__func__", None) is type(module).forward
    return not (by_class and forward.__self__ is module and module._compiled_call_impl is None)


def is_hooked(module: nn.Module) -> bool:
    """Whether a user's hook runs with this module. It may only watch, or may ablate."""
    hooks = [*getattr(module, kind).values() for kind in _HOOKS]
    hooks += [*getattr(nn.modules.module, f"_global{kind}").values() for kind in _HOOKS]
    return any(not str(getattr(h, "__module__", "")).startswith("transformers.") for h in hooks)


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate moves the model's inputs or weights between devices."""
    return any("_hf_hook" in vars(module) for module in model.modules())


def device_of(module: nn.Module) -> torch.device:
    """Where the module computes. An offloaded one's weights are elsewhere between calls."""
    for part in module.modules():
        hook: Any = vars(part).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if (device := getattr(each, "execution_device", None)) is not None:
                return torch.device(device)
    device = next(module.parameters()).device
    if device.type == "meta":
        raise AttnfieldError("the model's weights are on the meta device: load them first")
    return device


def home_of(model: nn.Module) -> torch.device:
    """Where the model takes its token ids."""
    return device_of(unwrapped(model).get_input_embeddings())


def with_weights(module: nn.Module) -> AbstractContextManager[object]:
    """Inside, the module's own weights can be read, even if accelerate has offloaded them."""
    if not any(part.is_meta for part in module.parameters(recurse=False)):
        return nullcontext()
    return align_module_device(module)


def require_describable(model: nn.Module) -> None:
    """Refuse the adapters whose effect no probe of the blocks would show."""
    for module in (model, unwrapped(model)):
        for adapter in getattr(module, "peft_config", {}).values():
            require_describable_adapter(adapter)


def require_describable_adapter(adapter: Any) -> None:
    """`adapter` is a PEFT config."""
    if adapter.is_prompt_learning:
        raise AttnfieldError(
            "prompt tuning and prefix tuning add positions that hold no token, "
            "which a mean field over token types cannot describe"
        )
    if getattr(adapter, "alora_invocation_tokens", None):
        raise AttnfieldError(
            "an activated LoRA changes the weights in the middle of a window, "
            "which a mean field cannot describe"
        )
