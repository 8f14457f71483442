"""What makes two loaded models the same model."""

import re
from typing import Any

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel

_SHAPES_THE_FORWARD_PASS = re.compile(
    "rope|rotary|scale_attn|softcap|pre_attn_scalar|hidden_act|activation_function|_eps|parallel_res"
)


def weights_fingerprint(model: PreTrainedModel) -> str:
    """A hash of the decoder's weights, rounded to bfloat16 so that `dtype` does not change it."""
    digest = xxhash.xxh3_128()
    for parameter in model.get_decoder().parameters():
        for chunk in parameter.detach().flatten().split(1 << 21):
            digest.update(chunk.bfloat16().view(torch.int16).cpu().numpy().data)
    return digest.hexdigest()


def behaviour(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings that change what the same weights compute, with nested keys joined by dots."""

    def flat(settings: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in settings.items():
            if isinstance(value, dict):
                found |= {f"{key}.{inner}": item for inner, item in flat(value).items()}
            else:
                found[key] = list(value) if isinstance(value, tuple) else value
        return found

    settings = flat(config.get_text_config().to_dict())
    return {key: value for key, value in settings.items() if _SHAPES_THE_FORWARD_PASS.search(key)}


def has_user_hooks(model: PreTrainedModel) -> bool:
    """A hook may only watch, or may ablate; its weights cannot tell."""
    hooks = (
        hook
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
