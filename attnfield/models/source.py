"""The model under study, whichever way it was given: by name, loaded, or synthetic."""

import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from attnfield.models.tokenizer import Tokenizer
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Model
lazy from attnfield.simulator.pretrained import loading, structure
lazy from attnfield.simulator.pretrained.adapters import find_adapter
lazy from attnfield.simulator.pretrained.borrowing import borrowed
lazy from attnfield.simulator.pretrained.decoder import Decoder
lazy from attnfield.simulator.pretrained.identity import Identity, behaviour, weights_fingerprint

type Device = str | torch.device | None
type DType = str | torch.dtype | None

_FULL_PRECISION = {"float32", "float64"}
"""These compute the same, to within what another device would change."""


class ModelSource:
    """A model with its tokenizer and identity. This base class holds a synthetic model."""

    name: str | None = None
    """The Hub name or folder from which the model can be loaded again."""
    revision: str | None = None
    is_pretrained = by_name = False
    options: dict[str, Any]
    """The arguments of `open_model` that open it again."""
    vocabulary: int
    max_context: int | None

    def __init__(self, model: Any):
        self.given, self.options = model, {"model": model}
        shape = model.architecture
        self.vocabulary, self.max_context = shape.vocabulary, shape.max_context

    @property
    def start_token(self) -> int | None:
        """The id at position 0 of every window. It never changes."""
        return self.given.architecture.start_token

    @cached_property
    def model(self) -> Model:
        return self.given

    @cached_property
    def fingerprint(self) -> str:
        return self.given.fingerprint()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        raise AttnfieldError("a synthetic model reads no text: give it an array of token ids")

    @property
    def decoder(self) -> Decoder:
        raise AttnfieldError("this needs next-token logits, which a synthetic model does not have")

    def identity(self) -> dict[str, Any]:
        """The model's name and settings, for which no weight is read."""
        return {
            "model": "synthetic",
            "source": None,
            "revision": None,
            "commit": None,
            "behaviour": {},
            "dtype": str(self.model.precision).removeprefix("torch."),
        }

    def record(self) -> dict[str, Any]:
        """`identity`, and what a field needs to know the model again. It reads the weights."""
        return {**self.identity(), "weights_fingerprint": self.fingerprint}

    def difference(self, meta: dict[str, Any]) -> str | None:
        """How this model differs from the one whose `record` is in `meta`, if it does."""
        return None if meta["weights_fingerprint"] == self.fingerprint else "its weights differ"

    def reads_as(self, other: ModelSource) -> bool:
        """Whether the two would open the same tokenizer."""
        given = self.options.get("tokenizer") is other.options.get("tokenizer")
        return given and (self.name, self.vocabulary) == (other.name, other.vocabulary)

    def has_hooks(self) -> bool:
        return False

    def require_followed(self, context: int) -> None:
        """Refuse a model that our run does not equal on windows of `context` tokens."""

    def require_unchanged(self) -> None:
        """A model in memory may have been edited since it was opened."""
        if not self.by_name and self._has_changed():
            raise AttnfieldError(
                "the model's weights, adapters or hooks have changed since this result was computed"
            )

    def _has_changed(self) -> bool:
        return self.given.fingerprint() != self.fingerprint

    def require_context(self, context: int) -> None:
        if context < 2:
            raise AttnfieldError(f"--context must be at least 2, not {context}")
        if self.max_context is not None and context > self.max_context:
            raise AttnfieldError(
                f"a window of {context:,} tokens is longer than the model's limit of "
                f"{self.max_context:,}: lower --context"
            )


class PretrainedSource(ModelSource):
    """A transformers decoder. Its weights are not read until they are needed."""

    is_pretrained = True

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        revision: str | None,
        device: Device,
        dtype: DType,
        start_token: int | None,
    ):
        self.given, self.revision, self._start_token = model, revision, start_token
        self.options = {
            "model": model,
            "tokenizer": tokenizer,
            "revision": revision,
            "device": device,
            "dtype": dtype,
        }
        self.by_name, self._adapter = isinstance(model, str | os.PathLike), None
        self._lock = threading.RLock()
        (self._find if self.by_name else self._take)(model, device, dtype)
        self.max_context = structure.context_limit(self.config)
        self.vocabulary = self.config.get_text_config().vocab_size
        if self._adapter and self._adapter.has_tokenizer:  # It may have been given more tokens.
            self.vocabulary = max(self.vocabulary, len(self._own_tokenizer))

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own decoder, and loads a named model again when it needs it."""
        made = {"_lock", "decoder", "model", "_identity", "weights"}
        return {name: value for name, value in vars(self).items() if name not in made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _find(self, model: Any, device: Device, dtype: DType) -> None:
        folder = Path(model).expanduser()
        local = folder.is_dir() or not isinstance(model, str)
        self.name = str(folder.resolve()) if local else model
        if local and self.revision is not None:  # transformers would ignore it.
            raise AttnfieldError(f"{model} is a folder, which has no revision {self.revision!r}")
        self.device = None if device == loading.SPREAD else loading.choose_device(device)
        """None where accelerate chooses."""
        self.dtype = loading.choose_dtype(dtype)
        self._adapter = adapter = find_adapter(self.name, self.revision)
        self._base = (
            (adapter.base, adapter.base_revision) if adapter else (self.name, self.revision)
        )
        self.config = loading.load_config(*self._base)

    def _take(self, model: Any, device: Device, dtype: DType) -> None:
        with borrowed():  # Another thread may have it in another type just now.
            inner = structure.unwrapped(model)
            structure.require_describable(model)
            stays = device is None or device == loading.SPREAD
            self.device = loading.choose_device(structure.home_of(model) if stays else device)
            self.dtype = loading.choose_dtype(dtype or inner.dtype)
            self.name, self.config = inner.name_or_path or None, inner.config
        if self.name and Path(self.name).is_dir():
            self.name = str(Path(self.name).resolve())

    @cached_property
    def start_token(self) -> int:
        if self._start_token is not None:
            return self._start_token
        if self.name is None and self.options["tokenizer"] is None:
            config = self.config.get_text_config()
            for name in ("bos_token_id", "eos_token_id"):
                if isinstance(stated := getattr(config, name, None), int):
                    return stated
        return self.tokenizer.start_token

    @cached_property
    def weights(self) -> Any:
        """The transformers model, in whatever wrappers it was given."""
        return self._loaded(self.dtype) if self.by_name else self.given

    def _loaded(self, dtype: torch.dtype | str) -> Any:
        model = loading.load_weights(*self._base, self.config, dtype, self.device)
        return self._adapter.applied_to(model, self.vocabulary) if self._adapter else model

    @cached_property
    def decoder(self) -> Decoder:
        with self._lock:  # Threads that share a field load its model once.
            if "decoder" not in vars(self):
                made = Decoder(self.weights, self.start_token, self.device, self.dtype)
                vars(self)["decoder"] = made
            return vars(self)["decoder"]

    @cached_property
    def model(self) -> Model:
        return self.decoder

    @cached_property
    def _identity(self) -> Identity:
        return Identity(self.decoder)

    @cached_property
    def fingerprint(self) -> str:
        # A named model is its weights and its config, and has the same fingerprint on any device.
        return self._identity.fingerprint(with_outputs=not self.by_name)

    @cached_property
    def _own_tokenizer(self) -> Any:
        if self.name is None:
            raise AttnfieldError("this model names no tokenizer: pass tokenizer= with it")
        if self._adapter and not self._adapter.has_tokenizer:
            return loading.load_tokenizer(*self._base)
        return loading.load_tokenizer(self.name, self.revision)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        source = self.options["tokenizer"]
        if source is None:
            source = self._own_tokenizer
        elif isinstance(source, str | os.PathLike):
            source = loading.load_tokenizer(str(source), None)
        return Tokenizer(source, self.vocabulary)

    def identity(self) -> dict[str, Any]:
        label = self.name or f"{self.config.model_type} in memory"
        file = "adapter_config.json" if self._adapter else "config.json"
        return {
            "model": Path(label).name if Path(label).is_absolute() else label,
            "source": self.name,
            "revision": self.revision,
            "commit": loading.hub_commit(label, self.revision, file) if self.by_name else None,
            "behaviour": behaviour(self.config),
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def record(self) -> dict[str, Any]:
        return {**super().record(), "model_probe": self._identity.record()}

    def difference(self, meta: dict[str, Any]) -> str | None:
        own, fitted = self.identity(), meta["behaviour"]
        if not self.by_name:
            self._identity  # noqa: B018 (as it is now, for `require_unchanged`)
        # Keys that one side lacks come from another version of transformers.
        if changed := [key for key, was in fitted.items() if own["behaviour"].get(key, was) != was]:
            return f"it has another {' and '.join(changed)}"
        if own["dtype"] != meta["dtype"] and {own["dtype"], meta["dtype"]} != _FULL_PRECISION:
            return f"it runs in {own['dtype']}, and the field's ran in {meta['dtype']}"
        if "model_probe" in meta:
            return self._identity.difference(meta["model_probe"])
        same = self._format_1_fingerprint == meta["weights_fingerprint"]
        return None if same else "its weights differ"

    def _has_changed(self) -> bool:
        now = PretrainedSource(**self.options, start_token=self.start_token)
        return now._identity.difference(self._identity.record(with_noise=False)) is not None

    @cached_property
    def _format_1_fingerprint(self) -> str:
        rounded = self.by_name and self.dtype == torch.float16  # Format 1 hashed them as saved.
        return weights_fingerprint(self._loaded("auto") if rounded else self.weights)

    def has_hooks(self) -> bool:
        return self.decoder.has_hooks

    def require_followed(self, context: int) -> None:
        self.decoder.require_followed(context)


def open_model(
    model: Any,
    tokenizer: Any = None,
    revision: str | None = None,
    device: Device = None,
    dtype: DType = None,
    start_token: int | None = None,
) -> ModelSource:
    """Find a model, without reading its weights.

    Args:
        model: A Hub name or a folder, of a model or a PEFT adapter; a transformers model in any
            wrappers; a (model, tokenizer) pair; or a synthetic model.
        tokenizer: A tokenizer, or its Hub name or folder. By default the model's own.
        revision: A branch, tag or commit on the Hub.
        device: Where to run. "auto" spreads a named model over GPUs, the CPU and the disk. By
            default a loaded model stays where it is, and a named one runs on CUDA if present.
        dtype: The type to run in. By default a loaded model's own, and float32 for a named one.
        start_token: The id that starts each window, by default the tokenizer's.
    """
    if isinstance(model, ModelSource):
        return model
    if isinstance(model, tuple):
        model, tokenizer = model
    if hasattr(model, "architecture"):
        return ModelSource(model)
    if isinstance(model, str | os.PathLike | torch.nn.Module):
        return PretrainedSource(model, tokenizer, revision, device, dtype, start_token)
    raise AttnfieldError(
        "a model is a Hub name, a folder, a transformers model or a synthetic model, "
        f"not {type(model).__name__}"
    )
