"""A transformers decoder behind the model protocol."""

import copy
from contextlib import suppress
from functools import cached_property, partial
from itertools import starmap

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from attnfield.simulator.pretrained import self_check
from attnfield.simulator.pretrained.attention import softmax_in
from attnfield.simulator.pretrained.borrowing import Override, borrowed
from attnfield.simulator.pretrained.runner import Runner
from attnfield.simulator.pretrained.self_check import Followed, follow, own_run, probing
from attnfield.simulator.pretrained.structure import block_kinds, blocks_of, context_limit
from attnfield.simulator.pretrained.surroundings import Stop, logits_in
from attnfield.simulator.pretrained.tracing import Trace
from attnfield.simulator.pretrained.values_only import without_queries_and_keys
from attnfield.simulator.pretrained.writes import Write, joined
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Architecture, Attention

__all__ = ["Decoder", "blocks_of"]

_CPU_LOGITS, _GPU_LOGITS = 7 << 20, 1 << 28


class Decoder(Runner):
    """Runs a decoder block by block, with the model's own code for everything but attention.

    No family is known by name. A probe shows that this run equals the model's own, and finds what
    its heads write. Make a new one after changing the model.

    Args:
        model: A transformers model, in any wrappers.
        start_token: The id at position 0 of every window.
        device: Where to run, by default where the model is.
        dtype: The type to run in, by default the model's.
    """

    def __init__(
        self,
        model: nn.Module,
        start_token: int,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ):
        with borrowed(), torch.inference_mode(False):
            super().__init__(model, device, dtype)
            if not 0 <= start_token < self.vocabulary:
                raise AttnfieldError(f"start token {start_token} is not among the model's ids")
            self.start_token, limit = start_token, context_limit(self.config)
            with probing(self):
                length = min(self_check.PROBE_TOKENS, limit or self_check.PROBE_TOKENS)
                self.own = own_run(self, self._probe_tokens(length))
                seen = self._learn(limit)
                self.architecture = self._describe(seen, limit)
                # They call a copy: a cycle would keep packed weights until a full collection.
                self._writes = list(starmap(copy.copy(self)._write, enumerate(seen)))

    def require_followed(self, context: int) -> None:
        """Repeat the self-check on a window of `context` tokens, where more can go wrong.

        A block that is built and masked like an earlier one would only repeat its result.
        """
        length = min(context, self_check.LONGEST_CHECK)
        if length > self.own.tokens.shape[1]:
            kinds = list(zip(block_kinds(self.model), self.windows, strict=True))
            depth = len(kinds) if self.own_modules else 1 + max(map(kinds.index, kinds))
            with probing(self):
                for _ in follow(self, own_run(self, self._probe_tokens(length), depth), False):
                    pass

    def logits(self, residual: Tensor) -> Tensor:
        """The model's own final norm and head, [N, w] -> [N, V]."""
        self._head_is_followed  # noqa: B018 (the check)
        return self._logits(residual)

    def losses(self, residual: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy in nats, [..., w] and [...] -> [...], a few rows of logits at a time."""
        budget = _CPU_LOGITS if self.device.type == "cpu" else _GPU_LOGITS
        step = max(64, budget // self.architecture.vocabulary)
        parts = zip(residual.flatten(0, -2).split(step), targets.flatten().split(step), strict=True)
        losses = [cross_entropy(self.logits(rows), ids, reduction="none") for rows, ids in parts]
        return torch.cat(losses).view(targets.shape)

    def output_maps(self, layer: int) -> Tensor:
        maps = self._writes[layer].maps().to(self.device, self.precision)
        return maps.unflatten(0, (self.architecture.heads, -1))

    def output_scale(self, layer: int, outputs: Tensor) -> Tensor | None:
        return self._writes[layer].scale(outputs)

    def values_only(self) -> Decoder:
        return self.overridden(self._without_queries_and_keys)

    @cached_property
    def _without_queries_and_keys(self) -> dict[int, list[Override]]:
        """Nothing is left out where a hook might read it, or where no gradient can be taken."""
        if not self.own_modules:
            with suppress(AttnfieldError), probing(self):
                return {
                    layer: without_queries_and_keys(self, layer, residual, self.own.tokens)
                    for layer, residual in enumerate(self.own.inputs)
                }
        return {}

    def _logits(self, residual: Tensor) -> Tensor:
        tokens = torch.full((len(residual), 1), self.start_token, device=self.device)
        output = self.run_head(tokens, residual[:, None].to(self.own.outputs[-1]))
        return logits_in(output)[:, 0].to(self.device, self.precision)

    @cached_property
    def _head_is_followed(self) -> bool:
        own = self.own
        if own.logits is None:
            raise AttnfieldError("this needs the language-model head: use AutoModelForCausalLM")
        with probing(self):
            ours, theirs = self._logits(own.outputs[-1][0]), own.logits[0]
            self_check.require_agreement(
                "the final norm and head", ours, theirs, theirs, own.epsilon
            )
        return True

    def _probe_tokens(self, length: int) -> Tensor:
        return self_check.probe_tokens(self.start_token, self.vocabulary, length).to(self.device)

    def _learn(self, limit: int | None) -> list[Followed]:
        """Set the runner up from the model's own run, and check it against that."""
        own = self.own
        self.stream_dtypes = [residual.dtype for residual in own.inputs]
        self.edited_after = {
            layer
            for layer, (made, given) in enumerate(zip(own.outputs, own.inputs[1:], strict=False))
            if not torch.equal(made.to(given).nan_to_num(), given.nan_to_num())
        }
        self.windows = self.surroundings.survey(self.start_token, limit)
        with suppress(Exception):
            return list(follow(self, own, tracing=True))
        self.drop_short_cuts()  # They may have been at fault.
        return list(follow(self, own, tracing=True))

    def _write(self, layer: int, found: Followed) -> Write:
        outputs = joined(found.outputs).to(self.devices[layer], found.attention.raw_values.dtype)
        through, running = partial(self._written, layer), partial(self.running, layer)
        return Write(layer, found.trace, outputs, through, running, self.own.epsilon)

    def _written(self, layer: int, outputs: Tensor) -> Tensor:
        """What a block makes of the joined head `outputs` [B, T, H·d], before any norm."""
        tokens = self.own.tokens.expand(len(outputs), -1)
        residual = self.own.inputs[layer].repeat(len(outputs), 1, 1)
        trace, call = Trace(residual, stop_at_sum=True), self.calls(tokens)[layer]

        def attend(attention: Attention) -> Tensor:
            heads = outputs.unflatten(2, (attention.pattern.extent.heads, -1)).permute(2, 0, 1, 3)
            return trace.as_heads(heads)

        with borrowed(), trace.through(self.blocks[layer]), suppress(Stop):
            self.run_block(layer, residual, call, attend)
        assert trace.before_norm is not None
        return trace.before_norm

    def _describe(self, seen: list[Followed], limit: int | None) -> Architecture:
        """Read the shapes from what attention is really given, which a config may not say."""
        patterns = [softmax_in(found.attention.pattern) for found in seen]
        shapes = {(len(found.outputs), *found.attention.raw_values.shape[::3]) for found in seen}
        if len(shapes) > 1:
            raise AttnfieldError("its layers differ in the number or size of their heads")
        heads, value_heads, head_dim = shapes.pop()
        return Architecture(
            layers=len(seen),
            heads=heads,
            value_heads=value_heads,
            head_dim=head_dim,
            width=self.own.inputs[0].shape[-1],
            vocabulary=self.vocabulary,
            start_token=self.start_token,
            causal=True,
            sliding_windows=tuple(pattern.sliding_window for pattern in patterns),
            max_context=limit,
            sinks=any(pattern.sinks is not None for pattern in patterns),
        )
