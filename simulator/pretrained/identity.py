"""What makes two loaded models the same model: what they compute, and their weights.

The probe sees adapters, hooks, patches and settings. Checksums see what a probe does not reach,
such as a rare token's embedding or an idle expert. They are made where the weights are.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedConfig

from attnfield.simulator.pretrained.decoder import Decoder
from attnfield.simulator.pretrained.self_check import OwnRun, own_run, probing
from attnfield.simulator.pretrained.structure import unwrapped, with_weights

_SHAPES_THE_FORWARD_PASS = re.compile(
    "rope|rotary|scale_attn|softcap|pre_attn_scalar|hidden_act|activation_function|_eps|parallel_res"
)
_DEPTHS = 4
_LEAST_TOLERANCE = 3e-5
"""Some hundred roundings of float32: another kernel's order of summation, or a merged adapter."""
_NOISE_MARGIN = 6
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Identity:
    """Of a decoder as it is now. Only a few numbers leave its device."""

    def __init__(self, decoder: Decoder):
        self._decoder, model = decoder, unwrapped(decoder.model)
        with probing(decoder), decoder.as_it_is():
            self.outputs = _sketch(decoder.own)
            self.layout = _hash([(name, p.shape) for name, p in model.named_parameters()])
            self.embeddings = _checksum([decoder.token_embeddings()])
            embedding = getattr(model.get_input_embeddings(), "weight", None)
            self.weights = _checksum(_weights_of(model, besides=embedding))
            self.buffers, self.buffer_count = _log_size_of_buffers(model)
        self.machine = _machine(decoder)

    def fingerprint(self, with_outputs: bool) -> str:
        """Without the outputs, whose last digits depend on the device, it is of weights alone."""
        outputs = self.outputs.tolist() if with_outputs else None
        return _hash([self.layout, self.embeddings, self.weights, outputs])

    def record(self, with_noise: bool = True) -> dict[str, Any]:
        """What a field keeps. `with_noise` runs the model, to see how far rounding moves it."""
        decoder, jittered = self._decoder, self.outputs
        if with_noise:
            with probing(decoder):
                jittered = _sketch(own_run(decoder, decoder.own.tokens, jitter=True))
        return {
            "outputs": base64.b64encode(self.outputs.astype("<f4").tobytes()).decode(),
            "noise": [float(f"{noise:.2g}") for noise in _distances(jittered, self.outputs)],
            **{name: getattr(self, name) for name in ("layout", "embeddings", "weights")},
            "buffers": [self.buffers, self.buffer_count],
            "machine": self.machine,
        }

    def difference(self, record: dict[str, Any]) -> str | None:
        """How this model differs from that of `record`, if it does."""
        comparable = record["layout"] == self.layout  # An adapter adds weights, even when off.
        if record["embeddings"] != self.embeddings or (
            comparable and record["weights"] != self.weights
        ):
            return "its weights differ"
        epsilon, (size, count) = self._decoder.own.epsilon, record["buffers"]
        if count == self.buffer_count and abs(size - self.buffers) > 4 * epsilon * count**0.5:
            return "a buffer differs"
        flat = np.frombuffer(base64.b64decode(record["outputs"]), "<f4")
        recorded = flat.reshape(len(record["noise"]), -1)
        if recorded.shape[1] != self.outputs.shape[1]:
            return "its longest window differs"
        distances = _distances(self.outputs, recorded)
        noise = _NOISE_MARGIN * np.array(record["noise"][: len(distances)])
        # Half precision is too coarse to allow for noise where the same kernels make none.
        if epsilon > _LEAST_TOLERANCE and record["machine"] == self.machine:
            noise[:] = 0
        if (distances > _LEAST_TOLERANCE + noise).any():
            return (
                f"its outputs on a probe differ by {distances.max():.1g}, "
                "as they would with another adapter, hook or patch"
            )
        return None


def _hash(parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=str).encode())


def _sketch(own: OwnRun) -> np.ndarray:
    """[rows, 3·T]: each token's log length and two cosines, at some depths and in the logits."""
    last = len(own.outputs) - 1
    streams = [own.outputs[last * (step + 1) // _DEPTHS] for step in range(_DEPTHS)]
    rows = []
    for stream in [*streams, *([] if own.logits is None else [own.logits])]:
        vectors = stream[0].double().nan_to_num(0, 0, 0)
        lengths = vectors.norm(dim=1, keepdim=True).clamp_min(1e-30)
        # A chirp is as good as a random direction, and no generator's version can change it.
        angles = torch.arange(vectors.shape[1], device=vectors.device).square().remainder(1_000_003)
        directions = 2**0.5 * torch.stack([angles.double().cos(), angles.double().sin()], 1)
        rows.append(torch.cat([lengths.log(), vectors @ directions / lengths], 1).flatten().cpu())
    return torch.stack(rows).float().numpy()


def _distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """About the relative difference of the vectors, in each row that both sketches have."""
    rows = min(len(one), len(other))
    return np.sqrt(np.square(one[:rows] - other[:rows]).mean(1))


def _weights_of(model: nn.Module, besides: Tensor | None = None) -> Iterator[Tensor]:
    """`model.parameters()`, with offloaded ones read in one module at a time."""
    owners = [
        (model.get_submodule(path), name)
        for full_name, weight in model.named_parameters()
        for path, _, name in [full_name.rpartition(".")]
        if weight is not besides
    ]
    for module, name in owners:
        with with_weights(module):
            yield module._parameters[name].detach()  # type: ignore[union-attr]


def _checksum(weights: Iterable[Tensor]) -> str:
    """Sums of the bits as integers, which are exact in any order, and so on any device."""
    sums = []
    for weight in weights:
        weight = weight.float() if weight.dtype == torch.float64 else weight
        if type(weight) in (Tensor, nn.Parameter) and weight.itemsize in _INTEGERS:
            kind = _INTEGERS[weight.itemsize]
            rows = torch.atleast_2d(weight.detach().view(kind)).sum(-1, dtype=kind).flatten().long()
            sums.append((rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())
    return _hash(torch.stack([part.to(sums[0].device) for part in sums]).tolist() if sums else [])


def _log_size_of_buffers(model: nn.Module) -> tuple[float, int]:
    """Σ log|b| over small buffers, and their size. A slow rotary frequency counts like any."""
    small = [b for b in model.buffers() if b.is_floating_point() and b.ndim < 2 and not b.is_meta]
    if not small:
        return 0.0, 0
    numbers = torch.cat([b.flatten().to(small[0].device, torch.float64) for b in small])
    return float(numbers.abs().clamp(1e-12, 1e12).nan_to_num().log().sum()), len(numbers)


def _machine(decoder: Decoder) -> str:
    """A hash of whatever chooses the kernels."""
    processors = {
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{dict(torch.cpu.get_capabilities())} {torch.get_num_threads()}"
        for device in decoder.devices
    }
    config = decoder.config.get_text_config()
    kernels = config._attn_implementation, config._experts_implementation
    return _hash([sorted(processors), kernels, torch.__version__, transformers.__version__])[:16]


def weights_fingerprint(model: nn.Module) -> str:
    """How format 1 knows a model: a hash of the decoder's weights, rounded to bfloat16."""
    digest = xxhash.xxh3_128()
    for parameter in _weights_of(unwrapped(model).get_decoder()):
        for chunk in parameter.flatten().split(1 << 21):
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
