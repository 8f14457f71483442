"""What a model does around its blocks: embedding, masks and angles, the final norm and the head.

None of it is written here. The model's own `forward` runs, with a tap in each block's place.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers import AttentionMaskInterface

from attnfield.simulator.pretrained.attention import BIDIRECTIONAL, IMPLEMENTATION
from attnfield.simulator.pretrained.borrowing import Override, borrowed, configs_of
from attnfield.simulator.pretrained.structure import blocks_of, decoder_of
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.windows import PADDING

_DESCRIBED_MASKS = "attnfield-described"
_PLAIN_CALL = {
    "use_cache": False,
    "return_dict": True,
    "output_hidden_states": False,
    "_output_attentions": False,
}


class Call(NamedTuple):
    """How the model calls a block, but for the residual stream."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_keyword: bool
    autocast: torch.dtype | None
    """Where the model's own `forward` turns it on, as it does after mixed-precision training."""

    def __call__(self, block: nn.Module, residual: Tensor) -> Any:
        with torch.autocast(residual.device.type, self.autocast, self.autocast is not None):
            if self.by_keyword:
                return block(hidden_states=residual, **self.kwargs)
            return block(residual, *self.args, **self.kwargs)


type Visit = Callable[[int, Tensor, Call], Any]
"""Stands in for every block: from its number, its input and its call to what it returns."""


class Stop(Exception):
    """Raised by a `Visit` that needs no more of the run."""


def stream_of(returned: Any) -> Tensor:
    """The residual stream in what a block returned."""
    return returned if isinstance(returned, Tensor) else returned[0]


def logits_in(output: Any) -> Tensor:
    """A patched `forward` may return the logits alone, or a tuple."""
    return stream_of(getattr(output, "logits", output))


class _Tap(nn.Module):
    """Takes a block's place and answers for its attributes, but runs none of its hooks."""

    def __init__(self, layer: int, block: nn.Module, visit: Visit):
        vars(self).update(layer=layer, block=block, visit=visit)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        residual = args[0] if args else kwargs.pop("hidden_states")
        kind = residual.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return self.visit(self.layer, residual, Call(args[1:], kwargs, not args, autocast))


def _described_mask(mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
    """In a mask's place, its window: a real one would have to be as long as the window."""
    first = torch.zeros((), dtype=torch.int64)
    if mask_function(first, first, first, first + 1):
        raise AttnfieldError(f"it {BIDIRECTIONAL}")
    # A chunk's first query sees only itself. `context_limit` keeps windows within one chunk.
    slides = local_size == 1 or (
        local_size and mask_function(first, first, first + local_size, first + local_size - 1)
    )
    mask: Any = torch.zeros(1, 1, 1, 1)
    mask.described_window = local_size if slides else 0
    return mask


AttentionMaskInterface.register(_DESCRIBED_MASKS, _described_mask)


class Surroundings:
    """Runs `model` without its blocks, under the `overrides` of the modules outside them."""

    def __init__(self, model: nn.Module, overrides: list[Override], device: torch.device):
        self.model, self.device, self.configs = model, device, configs_of(model)
        self.decoder, self._slots = decoder_of(model), blocks_of(model)._modules
        plain = [(vars(c), *setting) for c in self.configs for setting in _PLAIN_CALL.items()]
        self.overrides = overrides + plain
        self._blocks, self.depth = list(self._slots.items()), len(self._slots)
        self.masks: str | None = IMPLEMENTATION
        """Whose masks the blocks get: ours, which are none, or with None the model's own."""
        self.blocks_return_tuples = self.depends_on_length = False

    def implemented_by(self, name: str | None) -> list[Override]:
        """Attention and its masks are those registered as `name`, or with None the model's own."""
        return [(vars(c), "_attn_implementation_internal", name) for c in self.configs if name]

    def run(
        self, tokens: Tensor, visit: Visit, masks: str | None, positions: Tensor | None = None
    ) -> Any:
        """The model's output on `tokens` [B, T], or None if `visit` stopped it."""
        taps = [
            (self._slots, key, _Tap(layer, block, visit))
            for layer, (key, block) in enumerate(self._blocks)
        ]
        with (
            borrowed([*self.overrides, *self.implemented_by(masks), *taps]),
            torch.autocast(self.device.type, enabled=False),
            suppress(Stop),
        ):
            if self.depends_on_length and tokens.shape[1] > 1:
                # Dynamic RoPE keeps the angles of its longest input until it sees a short one.
                self.calls(tokens[:1, :1], masks)
            if positions is None:
                return self.model(input_ids=tokens.clamp_min(0))
            return self.decoder(input_ids=tokens.clamp_min(0), position_ids=positions)
        return None

    def skipped(self, residual: Tensor) -> Any:
        """What a block would return if it changed nothing."""
        return (residual, None) if self.blocks_return_tuples else residual

    @torch.no_grad()
    def calls(
        self, tokens: Tensor, masks: str | None, positions: Tensor | None = None
    ) -> tuple[Tensor, list[Call]]:
        """The first block's input, and each block's call."""
        inputs, calls = [], []

        def record(layer: int, residual: Tensor, call: Call) -> Any:
            inputs.append(residual.clone() if layer == 0 and masks is None else residual)
            calls.append(call)
            if layer == self.depth - 1:
                raise Stop
            return self.skipped(residual)

        self.run(tokens, record, masks, positions)
        return inputs[0].detach(), calls

    def calls_by_row(self, tokens: Tensor) -> tuple[Tensor, list[Call]]:
        """`calls`, where each padded row has the angles that it would have alone."""
        embedded, calls = self.calls(tokens, self.masks)
        if not self.depends_on_length or tokens.shape[1] == 1:
            return embedded, calls
        lengths = (tokens != PADDING).sum(1)
        leaves, layout = tree_flatten(calls)
        places = {id(x): n for n, x in enumerate(leaves) if _is_by_position(x, tokens.shape[1])}
        by_row = {key: leaves[n].expand(len(tokens), -1, -1).clone() for key, n in places.items()}
        for length in set(lengths.tolist()) - {0, tokens.shape[1]}:
            rows = (lengths == length).nonzero()[:, 0]
            alone = tree_leaves(self.calls(tokens[rows, :length], self.masks)[1])
            for key, place in places.items():
                by_row[key][rows, :length] = alone[place]
        return embedded, tree_unflatten([by_row.get(id(x), x) for x in leaves], layout)

    def resumed(self, tokens: Tensor, layer: int, residual: Tensor, to_end: bool) -> Any:
        """With `residual` as the output of block `layer`: the next block's input or, with
        `to_end`, the model's output."""
        reached = []

        def inject(visited: int, given: Tensor, _: Call) -> Any:
            if visited > layer and not to_end:
                reached.append(given)
                raise Stop
            return self.skipped(residual if visited == layer else given)

        output = self.run(tokens, inject, self.masks)
        return output if to_end else reached[0]

    def survey(self, start_token: int, limit: int | None) -> list[int | None]:
        """Learn whether the angles depend on the length, and return each mask's window: 0 for
        none, and None where the block is not given a mask of transformers' making."""
        tokens = torch.full((1, 3), start_token, device=self.device)
        far = self.calls(tokens, None, tokens.new_tensor([[0, 1, (limit or 3) - 1]]))[1]
        near = self.calls(tokens, _DESCRIBED_MASKS, tokens.new_tensor([[0, 1, 2]]))[1]
        pairs = {id(a): (a, b) for a, b in zip(tree_leaves(far), tree_leaves(near), strict=True)}
        self.depends_on_length = any(
            _is_by_position(a, 3) and not torch.equal(a[:, :2], b[:, :2]) for a, b in pairs.values()
        )
        described = (
            {x.described_window for x in tree_leaves(call) if hasattr(x, "described_window")}
            for call in near
        )
        return [windows.pop() if len(windows) == 1 else None for windows in described]


def _is_by_position(leaf: Any, length: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim == 3 and leaf.shape[1] == length
