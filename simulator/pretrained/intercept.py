"""Replacing head outputs inside a user's own model, for as long as a `with` block lasts.

The model keeps its own attention function, masks and cache. We wrap the function that each layer
looks up, and edit what it returns.
"""

import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnfield.simulator.pretrained.borrowing import eager, is_borrowed
from attnfield.simulator.pretrained.call_layout import CallLayout
from attnfield.simulator.pretrained.structure import blocks_of, decoder_of, home_of, unwrapped
from attnfield.theory.analysis.substitution import Substituted
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.placement import beside, moved
from attnfield.theory.core.variables import setting

type Plan = Callable[[CallLayout], Substituted | None]
"""From a call's windows to the edits that it needs, if any."""
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
"""Through which transformers, and torch's own wrapper, checkpoint a block."""


@dataclass
class _Call:
    layout: CallLayout
    substituted: Substituted | None
    wants_weights: bool
    reached: set[int] = field(default_factory=set)

    @cached_property
    def layers(self) -> set[int]:
        edits = self.substituted.edits if self.substituted else ()
        return {*edit.heads for edit in edits}


class Interception:
    """Inside `installed()`, calls to `model` have their heads edited as `plan` says.

    Args:
        model: a transformers model, which may be wrapped.
        start_token: the id with which every window must begin.
        layers: all that `plan` may edit.
        plan: called once for each call of the model.
    """

    def __init__(self, model: Any, start_token: int, layers: Collection[int], plan: Plan):
        self.model, self.start_token, self.plan = unwrapped(model), start_token, plan
        self.blocks, self.home = list(blocks_of(model)), home_of(model)
        self.layer_of = {part: layer for layer in layers for part in self.blocks[layer].modules()}
        self._call: ContextVar[_Call | None] = ContextVar("call", default=None)
        self._prompt_slots: ContextVar[int | None] = ContextVar("prompt_slots", default=None)

    @contextmanager
    def installed(self) -> Iterator[None]:
        model: Any = self.model
        # A multimodal wrapper hands its decoder embeddings, and only the wrapper sees the ids.
        is_text_only = model.config.get_text_config() is model.config
        decoder = decoder_of(model) if is_text_only else model.base_model
        with ExitStack() as undo:
            undo.enter_context(_lookup.through(self))
            undo.enter_context(_replacing(model, "under_substitute", True))
            undo.enter_context(_replacing(decoder, "forward", self._forward(decoder)))
            for module in self.layer_of:  # With this, GPT-2 looks up no attention function.
                if vars(module).get("reorder_and_upcast_attn"):
                    undo.enter_context(_replacing(module, "reorder_and_upcast_attn", False))
            if hasattr(model, "generate"):
                undo.enter_context(_replacing(model, "generate", self._generate(model.generate)))
            yield

    def _generate(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def generate(*args: Any, **kwargs: Any) -> Any:
            ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
            with setting(self._prompt_slots, 1 if ids is None else ids.shape[1]):
                return original(*args, **kwargs)

        return generate

    def _forward(self, decoder: nn.Module) -> Callable[..., Any]:
        original: Any = decoder.forward
        names = list(inspect.signature(type(decoder).forward).parameters)[1:]

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_borrowed():
                return original(*args, **kwargs)
            kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
            layout = CallLayout(kwargs, self.start_token, self._prompt_slots.get(), self.home)
            if layout.shifted and kwargs.get("position_ids") is None:
                kwargs["position_ids"] = layout.positions[:, layout.cached :].to(layout.device)
            with torch.autocast(layout.device.type, enabled=False):
                substituted = self.plan(layout)
            wants_weights = kwargs.get("output_attentions") or self.model.config.output_attentions
            call = _Call(layout, substituted, bool(wants_weights))
            with setting(self._call, call), self._checkpointing(call):
                output = original(**kwargs)
            if missed := call.layers - call.reached:
                raise AttnfieldError(
                    f"layer {min(missed)} computed its attention out of our reach, or was not run, "
                    "so its heads were not replaced"
                )
            parts = output.values() if isinstance(output, dict) else output
            kept = next((part for part in parts if isinstance(part, Cache)), None)
            if kept is not None:
                layout.remember(kept)
            return output

        return forward

    @contextmanager
    def _checkpointing(self, call: _Call) -> Iterator[None]:
        """A checkpointed block runs again in the backward pass, perhaps after `installed()`."""

        def replay(block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _lookup.through(self), setting(self._call, call):
                return block(*args, **kwargs)

        def checkpoint(original: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
            return original(partial(replay, block), *args, **kwargs)

        with ExitStack() as undo:
            for block in self.blocks if torch.is_grad_enabled() else ():
                for name in filter(vars(block).get, _CHECKPOINTERS):
                    wrapped = partial(checkpoint, vars(block)[name])
                    undo.enter_context(_replacing(block, name, wrapped))
            yield

    def attend(
        self, own: Callable[[Tensor], Any], module: nn.Module, value: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """What the attention function returns. `own` runs the model's on values [B, Hv, K, d]."""
        call, layer = self._call.get(), self.layer_of[module]
        if call is None:
            raise AttnfieldError("under substitute, call the whole model with input_ids")
        if call.substituted is None or layer not in call.layers:
            return own(value)
        if value.device != (home := call.layout.device):  # The model is spread over devices.
            own_there = partial(beside, value, home, own)
            return moved(self.attend(own_there, module, value.to(home)), value.device)
        call.reached.add(layer)
        layout, heads = call.layout, _OwnHeads(own, value, call.layout)
        with torch.autocast(value.device.type, enabled=False):
            outputs = layout.from_queries(call.substituted(layer, heads))
        outputs = outputs.permute(1, 2, 0, 3).to(value.dtype).contiguous()
        weights = heads.intact[1] if call.wants_weights else None
        if weights is not None:
            expected, used = call.substituted.expected_weights(layer)
            expected = layout.weights_by_slot(expected, weights.shape[3]).to(weights.dtype)
            used = layout.from_queries(used)
            weights = expected.transpose(0, 1).where(used.transpose(0, 1), weights)
        if value.requires_grad and not outputs.requires_grad:
            # The heads' weights get a gradient of zero, and not none, which DDP would refuse.
            outputs = outputs.where(outputs.new_ones((), dtype=torch.bool), heads.intact[0])
        return outputs, weights


class _OwnHeads:
    """One layer as the model's own attention function computes it, when it is asked to."""

    def __init__(self, own: Callable[[Tensor], Any], value: Tensor, layout: CallLayout):
        self._value, self._layout = value, layout
        kind = value.device.type
        autocast = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        self._own = autocast(own)

    @cached_property
    def intact(self) -> tuple[Tensor, Tensor | None]:
        return self._own(self._value)

    @property
    def raw_values(self) -> Tensor:
        return self._layout.keys_to_windows(self._value.transpose(0, 1))

    def output(self, values: Tensor | None = None) -> Tensor:
        if values is None:
            outputs, _ = self.intact
        else:
            values = self._layout.windows_to_keys(values, self._value.shape[2])
            outputs, _ = self._own(values.transpose(0, 1).to(self._value))
        return self._layout.to_queries(outputs.permute(2, 0, 1, 3))


class _Lookup:
    """Stands in for transformers' look-up of attention functions, while any interception lasts."""

    def __init__(self) -> None:
        self._lock, self._undo = threading.Lock(), ExitStack()
        self._active: list[Interception] = []

    @contextmanager
    def through(self, interception: Interception) -> Iterator[None]:
        with self._lock:
            if not self._active:
                wrapped = partial(self._find, ALL_ATTENTION_FUNCTIONS.get_interface)
                self._undo.enter_context(
                    _replacing(ALL_ATTENTION_FUNCTIONS, "get_interface", wrapped)
                )
                # Compiled code would go on running the attention that it has traced.
                self._undo.enter_context(eager)
            self._active.append(interception)
        try:
            yield
        finally:
            with self._lock:
                self._active.remove(interception)
                if not self._active:
                    self._undo.close()

    def _find(self, original: Any, name: str, default: Any) -> Any:
        function = original(name, default)
        return function if is_borrowed() else partial(self._attend, function)

    def _attend(
        self,
        function: Any,
        module: nn.Module,
        query: Any,
        key: Any,
        value: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def own(values: Tensor) -> Any:
            return function(module, query, key, values, *args, **kwargs)

        owner = next((one for one in self._active[::-1] if module in one.layer_of), None)
        return own(value) if owner is None else owner.attend(own, module, value)


_lookup = _Lookup()


@contextmanager
def _replacing(owner: object, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
