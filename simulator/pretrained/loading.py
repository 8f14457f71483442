"""Finding a pretrained model: its configuration first, so that mistakes show before a download."""

import inspect
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
lazy from accelerate.utils import get_max_memory

from attnfield.simulator.pretrained.attention import BIDIRECTIONAL
from attnfield.simulator.pretrained.failures import explained
from attnfield.simulator.pretrained.structure import blocks_of
from attnfield.theory.core.errors import AttnfieldError

DTYPES = ("float32", "bfloat16", "float16", "float64")
SPREAD = "auto"
"""The device that lets accelerate place the weights on GPUs, the CPU and the disk."""
_WEIGHTS_SHARE = 0.5
"""Of each device's free memory, under `SPREAD`. The rest is for tables and activations."""
_OLD_MASKS = (".masked_bias", ".attn.bias", ".attention.bias")
"""Constants that older versions of transformers saved with the weights."""


def choose_device(device: str | torch.device | None) -> torch.device:
    """CUDA if present, unless told otherwise."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise AttnfieldError(f"{device!r} is not a device: use cpu, cuda or cuda:N") from None
    if chosen.type not in ("cpu", "cuda"):
        raise AttnfieldError(f"device {chosen} is not supported: use cpu, cuda or cuda:N")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise AttnfieldError(f"device {chosen} is not available: use --device cpu")
    if chosen.type == "cuda" and chosen.index is None:  # The current GPU may change later.
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    if name not in DTYPES:
        raise AttnfieldError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return getattr(torch, name)


def load_config(name: str, revision: str | None) -> PreTrainedConfig:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise AttnfieldError(f"the model folder {name} does not exist")
    with explained("model", name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        _require_decoder(config)
    return config


def _require_decoder(config: Any) -> None:
    """Refuse what would plainly fail the self-check, before its weights are downloaded."""
    kind, subject = type(config), f"cannot follow this {config.model_type} model: it"
    if config.is_encoder_decoder or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise AttnfieldError(f"{subject} is not a causal language model")
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True):
        raise AttnfieldError(f"{subject} {BIDIRECTIONAL}")
    code = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind])
    if config.get_text_config() is config and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise AttnfieldError(f"{subject} has no softmax attention that we can reach")


def load_tokenizer(name: str, revision: str | None) -> Any:
    with explained("tokenizer", name, revision):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # A folder with no tokenizer files yields one that holds only its special tokens.
    added = tokenizer.added_tokens_decoder  # Mistral's own class has a stub in its place.
    if isinstance(added, dict) and len(tokenizer) <= len(added):
        raise AttnfieldError(f"{name!r} has no tokenizer files: save the tokenizer with the model")
    return tokenizer


def load_weights(
    name: str,
    revision: str | None,
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    device: torch.device | None,
) -> Any:
    """The model on `device` or, with None, spread over what there is."""
    with explained("weights", name, revision):
        scratch = None if device else tempfile.TemporaryDirectory(prefix="attnfield-offload-")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **({} if scratch is None else _spreading(scratch.name)),
        )
        model, report = loaded
        _require_whole(name, model, report)
        model.attnfield_scratch = scratch  # The folder goes when the model does.
        return model.to(device) if device else model


def _spreading(scratch: str) -> dict[str, Any]:
    room = {device: int(_WEIGHTS_SHARE * free) for device, free in get_max_memory().items()}
    room.pop("mps", None)
    return {"device_map": "auto", "max_memory": room, "offload_folder": scratch}


def _require_whole(name: str, model: Any, report: dict[str, Any]) -> None:
    """transformers leaves a missing weight random, and drops one that it has no place for."""
    if missing := sorted(report["missing_keys"]):
        raise AttnfieldError(f"{name!r} lacks {len(missing)} weights, such as {missing[0]}")
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        raise AttnfieldError(
            f"{name!r} has {len(misshapen)} weights of another shape than its config gives, "
            f"such as {misshapen[0]}"
        )
    blocks = blocks_of(model)
    path = next(path for path, module in model.named_modules() if module is blocks) + "."
    prefixes = path, path.removeprefix(f"{model.base_model_prefix}.")
    dropped = sorted(key for key in report["unexpected_keys"] if key.startswith(prefixes))
    if dropped := [key for key in dropped if not key.endswith(_OLD_MASKS)]:
        raise AttnfieldError(
            f"the blocks of {name!r} hold {len(dropped)} weights that {type(model).__name__} "
            f"would drop, such as {dropped[0]}: it is another architecture than its config says"
        )


def hub_commit(name: str, revision: str | None, file: str = "config.json") -> str | None:
    """The commit that a Hub revision stood for when its `file` was downloaded."""
    if Path(name).is_dir():
        return None
    cached = try_to_load_from_cache(name, file, revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else None
