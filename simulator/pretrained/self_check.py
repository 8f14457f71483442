"""Showing on a probe that our run of a model equals its own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfield.simulator.pretrained.attention import softmax_in
from attnfield.simulator.pretrained.borrowing import borrowed
from attnfield.simulator.pretrained.runner import Runner
from attnfield.simulator.pretrained.structure import unwrapped
from attnfield.simulator.pretrained.surroundings import Call, Stop, logits_in, stream_of
from attnfield.simulator.pretrained.tracing import Trace
from attnfield.theory.core.errors import AttnfieldError, one_line
from attnfield.theory.core.model import Attention
from attnfield.theory.core.patterns import for_heads, widened

PROBE_TOKENS = 16
LONGEST_CHECK = 1024
"""A model's own eager attention takes memory in the square of this."""


class OwnRun(NamedTuple):
    """What the model computes by itself on `tokens` [1, T]."""

    tokens: Tensor
    inputs: list[Tensor]
    """[1, T, w] for each block."""
    outputs: list[Tensor]
    logits: Tensor | None
    """[1, T, V], if it has a head and was run that far."""
    epsilon: float
    """The relative rounding error of its arithmetic."""


def probe_tokens(start_token: int, vocabulary: int, length: int) -> Tensor:
    """[1, length]: the start token, then low ids, which are trained ones, with some repeats.

    Saved fields depend on these ids.
    """
    steps = torch.arange(length)
    ids = (331 * (steps % 11 + steps // PROBE_TOKENS) ** 2 + 262) % min(vocabulary, 4093)
    return ids.where(steps > 0, start_token)[None]


def _rounding_of(dtypes: list[torch.dtype]) -> float:
    """Even in float64, transformers takes norms, angles and the softmax in float32."""
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes))


@contextmanager
def _full_float32() -> Iterator[None]:
    """TF32 and its like would round a float32 probe as coarsely as float16."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    coarse = {s: s.fp32_precision for s in settings if s.fp32_precision not in ("ieee", "none")}
    try:
        for setting in coarse:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in coarse.items():
            setting.fp32_precision = precision


@contextmanager
def probing(runner: Runner) -> Iterator[None]:
    """Whatever goes wrong inside is a refusal that names the model and the cause."""
    subject = f"cannot follow this {runner.config.model_type} model"
    plain = torch.autocast(runner.device.type, enabled=False)
    try:
        with borrowed(), torch.inference_mode(False), torch.no_grad(), plain, _full_float32():
            yield
    except torch.OutOfMemoryError, MemoryError:
        raise
    except AttnfieldError as error:
        raise AttnfieldError(f"{subject}: {error}") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise AttnfieldError(f"{subject}: a probe of it raised {cause}") from error


def own_run(
    runner: Runner, tokens: Tensor, blocks: int | None = None, jitter: bool = False
) -> OwnRun:
    """The model's own code, attention included, on `tokens` [1, T]: whole, or its first `blocks`.

    `jitter` moves the first block's input by one rounding error, as another device might.
    """
    inputs, outputs, order, types = [], [], [], [runner.dtype]
    around, depth = runner.surroundings, blocks or len(runner.blocks)

    def watch(layer: int, residual: Tensor, call: Call) -> Any:
        types.append(call.autocast or runner.dtype)
        if jitter and layer == 0:
            signs = torch.arange(residual.numel(), device=residual.device).sin().sign()
            residual = residual + (residual * signs.view_as(residual) * _rounding_of(types)).to(
                residual
            )
        order.append(layer)
        inputs.append(residual.clone())
        returned = runner.run_own_block(layer, residual, call)
        around.blocks_return_tuples = not isinstance(returned, Tensor)
        outputs.append(stream_of(returned).clone())
        if blocks and layer == depth - 1:
            raise Stop
        return returned

    output = around.run(tokens, watch, None)
    if order != list(range(depth)):
        raise AttnfieldError("it does not run each of its blocks once, in order")
    if inputs[0].shape[:-1] != tokens.shape:
        raise AttnfieldError("its residual stream is not one vector for each token")
    has_head = not blocks and unwrapped(runner.model).get_output_embeddings() is not None
    logits = logits_in(output) if has_head else None
    return OwnRun(tokens, inputs, outputs, logits, _rounding_of(types))


class Followed(NamedTuple):
    """Our run of one block."""

    attention: Attention
    outputs: Tensor
    """[H, 1, T, d], of its heads."""
    trace: Trace


def follow(runner: Runner, own: OwnRun, tracing: bool) -> Iterator[Followed]:
    """Check each block in turn on the input that it had in `own`, so no error is carried on."""
    embedded = runner.embed(own.tokens)
    require_agreement("the embedding", embedded, own.inputs[0], own.inputs[0], own.epsilon)
    for layer, (given, made) in enumerate(zip(own.inputs, own.outputs, strict=True)):
        given = given.to(runner.devices[layer])
        ours, followed = _run_block(runner, layer, given, own.tokens, tracing)
        logits = _largest_logits(followed.attention).to(made.device)
        require_agreement(f"layer {layer}", ours, made, made - given.to(made), own.epsilon, logits)
        yield followed


def _run_block(
    runner: Runner, layer: int, residual: Tensor, tokens: Tensor, tracing: bool
) -> tuple[Tensor, Followed]:
    trace, found, call = Trace(residual), [], runner.calls(tokens)[layer]

    def attend(attention: Attention) -> Tensor:
        with trace.paused():
            found.append(Followed(attention, attention.output(), trace))
        return trace.as_heads(found[-1].outputs)

    with trace.through(runner.blocks[layer]) if tracing else nullcontext():
        output = runner.run_block(layer, residual, call, attend)
    if len(found) != 1:
        what = "attends more than once" if found else "has no softmax attention that we can reach"
        raise AttnfieldError(f"layer {layer} {what}")
    return output, found[0]


def _largest_logits(attention: Attention) -> Tensor:
    """[T], a bound on each query's logits, whose rounding error the softmax passes on."""
    softmax = softmax_in(attention.pattern)
    queries, keys = (widened(x).norm(dim=-1) for x in (softmax.queries, softmax.keys))
    longest = for_heads(keys, len(queries)).amax(-1, keepdim=True)
    return softmax.scale * (queries * longest).amax((0, 1))


def disagreement(
    ours: Tensor, own: Tensor, change: Tensor, epsilon: float, logits: Tensor | float = 0
) -> float:
    """0 if two runs [..., w] agree to rounding, and otherwise their largest relative difference.

    They may differ in the second half of the digits of `change`, the part that was computed anew.
    Rounding may also send a token to another expert, so a few tokens may differ altogether, and
    in half precision many.
    """
    ours = widened(ours).to(own.device)
    error, size, changed = (widened(x).norm(dim=-1) for x in (ours - own, own, change))
    allowed = (epsilon**0.5 + epsilon * logits) * changed + 4 * epsilon * size
    wrong = (error > allowed) | (error.isnan() & size.isfinite())
    spared = wrong.numel() // (PROBE_TOKENS if epsilon < 1e-6 else 2)
    return float((error / changed)[wrong].max()) if wrong.sum() > spared else 0.0


def require_agreement(what: str, *compared: Any) -> None:
    """`compared` are the arguments of `disagreement`."""
    if difference := disagreement(*compared):
        raise AttnfieldError(
            f"our run of {what} differs from the model's own (relative error {difference:.2g}): "
            "it must be deterministic, with causal softmax attention and blocks that share only "
            "the residual stream"
        )
