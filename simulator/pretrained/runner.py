"""Running one block of a transformers model at a time, with our attention in place of its own."""

import copy
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from attnfield.simulator.pretrained import fast_layers, structure
from attnfield.simulator.pretrained.attention import IMPLEMENTATION, Route, routed
from attnfield.simulator.pretrained.borrowing import Override, borrowed, configs_of, frozen, twin
from attnfield.simulator.pretrained.spread import SpreadBackend
from attnfield.simulator.pretrained.structure import blocks_of
from attnfield.simulator.pretrained.surroundings import Call, Surroundings, stream_of
from attnfield.theory.backends import choose_backend
from attnfield.theory.backends.cpu import heap
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attend, Attention, own_output
from attnfield.theory.core.placement import moved


class Runner:
    """A model with hooks or patches runs on its own modules, which are restored after each block.
    Any other runs on a copy of them that shares the weights. Nothing here is checked."""

    def __init__(self, model: Any, device: torch.device | None, dtype: torch.dtype | None):
        inner = structure.unwrapped(model)
        self.config = inner.config
        chosen = inner.config.get_text_config()._attn_implementation
        if chosen == IMPLEMENTATION or getattr(inner, "under_substitute", False):
            raise AttnfieldError("this model is under substitute: leave that block first")
        structure.require_describable(model)
        own_device, dispatched = structure.home_of(model), structure.is_dispatched(model)
        self.device, self.dtype = device or own_device, dtype or inner.dtype
        if dispatched and self.device != own_device:
            raise AttnfieldError(f"accelerate has placed this model, so it cannot move to {device}")
        self.precision = torch.promote_types(self.dtype, torch.float32)
        self.backend = choose_backend(self.device, self.dtype)
        if dispatched:
            offloaded = any(weight.is_meta for weight in model.parameters())
            self.backend = SpreadBackend(self.backend, self.device, offloaded)
        self._room_for_activations = heap.reserve() if self.device.type == "cpu" else None

        modules = list(model.modules())
        self.has_hooks = any(map(structure.is_hooked, modules))
        self.is_customised = self.has_hooks or any(map(structure.is_patched, modules))
        self.may_pad = not self.is_customised
        self.own_modules = own_modules = self.is_customised or dispatched
        self.model = model if own_modules else twin(model, {})
        self.blocks = list(blocks_of(self.model))
        self.devices = [structure.device_of(b) if dispatched else self.device for b in self.blocks]

        inside = [list(block.modules()) for block in self.blocks]
        in_blocks = {id(module) for group in inside for module in group}
        outside = [module for module in self.model.modules() if id(module) not in in_blocks]
        elsewhere = None if self.device == own_device else self.device
        cast = None if self.dtype == inner.dtype else self.dtype
        made: dict[int, Any] = {}
        groups = [*inside, outside]
        self._frozen = [frozen(group, elsewhere, cast, made) for group in groups]
        self.may_pack = pack = not own_modules and fast_layers.may_pack(model)
        if self.dtype == torch.float64:  # The grouped product of experts takes no such type.
            looped = [
                (vars(c), "_experts_implementation_internal", "eager")
                for c in configs_of(self.model)
            ]
            self._frozen = [still + looped for still in self._frozen]
        places = [*self.devices, self.device]
        self._own = [
            still + fast_layers.faster_products(group, place, self.dtype, pack and group is outside)
            for still, group, place in zip(self._frozen, groups, places, strict=True)
        ]
        self._fast = [
            fast_layers.faster_block(group, place, self.dtype, pack)
            for group, place in zip(inside, self.devices, strict=True)
        ]
        self.vocabulary = len(inner.get_input_embeddings().weight)  # type: ignore[arg-type]
        self.surroundings = Surroundings(self.model, self._own[-1], self.device)
        self._ours = self.surroundings.implemented_by(IMPLEMENTATION)
        # A hook may read or edit the mask, so it gets the one that it knows.
        self.surroundings.masks = None if self.is_customised else IMPLEMENTATION
        self.windows: list[int | None] = [None] * len(self.blocks)
        """Each layer's `Route.sliding_window`."""
        self.stream_dtypes = [self.dtype] * len(self.blocks)
        self.edited_after: set[int] = set()
        """The blocks whose output the model changes on its way to the next."""
        self._last: tuple[Tensor | None, list[Call]] = None, []

    def as_it_is(self) -> AbstractContextManager[None]:
        """Inside, every module of `self.model` has the weights that it runs with."""
        return borrowed([*group for group in self._frozen])

    def device_of(self, layer: int) -> torch.device:
        return self.devices[layer]

    def token_embeddings(self) -> Tensor:
        embedding: Any = structure.unwrapped(self.model).get_input_embeddings()
        with borrowed(self._frozen[-1]), torch.no_grad():
            if type(embedding) is nn.Embedding or not list(embedding.children()):
                with structure.with_weights(embedding):
                    return embedding.weight
            return embedding(torch.arange(self.vocabulary, device=self.device)[None])[0]  # Adapted.

    def embed(self, tokens: Tensor) -> Tensor:
        embedded, calls = self.surroundings.calls_by_row(tokens)
        self._last = tokens, calls
        return embedded

    def block(
        self, layer: int, residual: Tensor, tokens: Tensor, attend: Attend = own_output
    ) -> Tensor:
        residual = self.run_block(layer, residual, self.calls(tokens)[layer], attend)
        if layer in self.edited_after:
            residual = self.surroundings.resumed(tokens, layer, residual, to_end=False)
        return residual

    def calls(self, tokens: Tensor) -> list[Call]:
        """What the model passes to each block for `tokens` [B, T], such as rotary angles."""
        known, calls = self._last
        if known is not tokens:
            calls = self.surroundings.calls_by_row(tokens)[1]
            self._last = tokens, calls
        return calls

    def running(self, layer: int) -> AbstractContextManager[None]:
        """Inside, the modules of a block run our way."""
        return borrowed([*self._frozen[layer], *self._fast[layer], *self._ours])

    def run_block(self, layer: int, residual: Tensor, call: Call, attend: Attend) -> Tensor:
        """One block as the model would `call` it, [B, T, w] -> [B, T, w]."""
        place, dtype = self.devices[layer], self.stream_dtypes[layer]
        if place != self.device:
            attend = partial(_at_home, attend, self.device)
        if self.is_customised:  # A hook may edit in place what is not its own.
            attend = partial(_copied, attend)
        residual = residual.to(place, dtype, copy=self.is_customised)
        with self.running(layer), routed(Route(attend, self.backend, self.windows[layer])):
            return stream_of(call(self.blocks[layer], residual)).to(self.device)

    def calls_at(self, tokens: Tensor, positions: Tensor) -> list[Call]:
        """`calls`, where the tokens stand at `positions` [B, T]."""
        return self.surroundings.calls(tokens, IMPLEMENTATION, positions)[1]

    def run_own_block(self, layer: int, residual: Tensor, call: Call) -> Any:
        """What the block returns with its own attention and activations."""
        with borrowed(self._own[layer]):
            return call(self.blocks[layer], residual)

    def run_head(self, tokens: Tensor, residual: Tensor) -> Any:
        """The model's output on `tokens` [B, T], if its last block made `residual` [B, T, w]."""
        residual = residual.clone() if self.is_customised else residual
        return self.surroundings.resumed(tokens, len(self.blocks) - 1, residual, to_end=True)

    def overridden(self, by_layer: dict[int, list[Override]]) -> Self:
        """A copy whose blocks run with more overrides."""
        changed = copy.copy(self)
        changed._fast = [fast + by_layer.get(layer, []) for layer, fast in enumerate(self._fast)]
        return changed

    def drop_short_cuts(self) -> None:
        """From now on, use the model's own activations and masks."""
        self._fast, self.surroundings.masks, self._last = self._own, None, (None, [])


def _copied(attend: Attend, attention: Attention) -> Tensor:
    return attend(attention).clone()


def _at_home(attend: Attend, home: torch.device, attention: Attention) -> Tensor:
    pattern, values = moved((attention.pattern, attention.raw_values), home)
    return attend(Attention(pattern, values, attention.backend)).to(attention.raw_values.device)
