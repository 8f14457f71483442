"""A transformer whose attention is planted and whose other weights are random."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import layer_norm

from attnfield.simulator.synthetic import sizes
from attnfield.simulator.synthetic.attention import LayerLogits, PlantedPattern
from attnfield.simulator.synthetic.fingerprint import fingerprint
from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.languages import generator
from attnfield.simulator.synthetic.parts import PairPart
from attnfield.theory.backends import choose_backend
from attnfield.theory.core.arguments import finite_array, finite_number
from attnfield.theory.core.blocks import run_blocks
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.limits import counted
from attnfield.theory.core.model import Architecture, Attend, Attention, own_output

_PRECISIONS = {"float32": torch.float32, "float64": torch.float64}
_MLP_WIDENING = 2


class Weights(NamedTuple):
    """One block's maps, each applied on the right."""

    values: Tensor
    output: Tensor
    up: Tensor
    down: Tensor


class SyntheticModel:
    """x ← x + Σ_h A_h·N(x)·W_V·W_O, and then x ← x + mlp·relu(N(x)·W_up)·W_down.

    Args:
        types: the text's ids are 0 to types - 1. The start token's id is `types`.
        heads: a head or a list of heads, used in every layer, or one list for each layer.
        layers: how many. By default 1, or as many as `heads` has lists.
        width: of the residual stream. A head has max(1, width // heads) numbers.
        causal: whether a query sees only itself and earlier keys.
        start: whether windows begin with a start token.
        norm: whether N is a layer norm or the identity.
        mlp: the strength of a random ReLU MLP.
        positional: the size of a sinusoid added to the embeddings. At 0, the first layer's values
            depend on the type alone.
        values: [vocabulary, w]. These replace the random embeddings, with W_V = W_O = I in every
            head, so they are the first layer's values.
        dtype: float64 or float32.
        seed: draws the weights.
    """

    device = torch.device("cpu")
    may_pad = False

    def __init__(
        self,
        types: int,
        heads: Head | Sequence[Head] | Sequence[Sequence[Head]],
        *,
        layers: int | None = None,
        width: int = 16,
        causal: bool = True,
        start: bool = True,
        norm: bool = False,
        mlp: float = 0.0,
        positional: float = 0.0,
        values: ArrayLike | None = None,
        dtype: str | torch.dtype = "float64",
        seed: int = 0,
    ):
        self.types = counted("types", types, sizes.TYPES)
        self.heads = _by_layer(heads, layers)
        """A list of `Head`s for each layer."""
        self.norm, self.mlp = norm, finite_number("mlp", mlp)
        self.positional = finite_number("positional", positional)
        if (name := str(dtype).removeprefix("torch.")) not in _PRECISIONS:
            raise AttnfieldError(f"dtype must be float32 or float64, not {name}")
        self.precision, self.backend = _PRECISIONS[name], choose_backend(self.device)
        random, vocabulary, count = generator(seed), types + start, len(self.heads[0])
        if values is None:
            sizes.require_size("width × types", counted("width", width, sizes.WIDTH), vocabulary)
            embeddings = random.standard_normal((vocabulary, width))
            head_dim = max(1, width // count)
        else:
            embeddings = finite_array("values", values, (vocabulary, "d"))
            width = head_dim = embeddings.shape[1]
        sizes.require_size(
            "layers × width²", len(self.heads), width, width, most=sizes.ENTRIES // 2
        )
        paired = any(head.active(PairPart) for layer in self.heads for head in layer)
        by_type = "types² × layers × heads" if paired else "types × layers × heads"
        sizes.require_size(by_type, types ** (1 + paired), len(self.heads), count)
        self.embeddings = torch.tensor(embeddings, dtype=self.precision)
        self.architecture = Architecture(
            layers=len(self.heads),
            heads=count,
            value_heads=count,
            head_dim=head_dim,
            width=width,
            vocabulary=vocabulary,
            start_token=types if start else None,
            causal=causal,
            sliding_windows=(None,) * len(self.heads),
            max_context=None,
        )
        self.weights = [self._draw_weights(random, values is not None) for _ in self.heads]
        self._logits = [
            LayerLogits(h, types, self.architecture, self.precision) for h in self.heads
        ]

    def _draw_weights(self, random: np.random.Generator, identity: bool) -> Weights:
        shape = self.architecture
        width, inner = shape.width, shape.heads * shape.head_dim
        hidden = _MLP_WIDENING * width
        shapes = (width, inner), (inner, width), (width, hidden), (hidden, width)
        maps = [random.standard_normal(size) / np.sqrt(size[0]) for size in shapes]
        if identity:
            maps[:2] = (np.tile(np.eye(width), reps) for reps in (shape.heads, (shape.heads, 1)))
        return Weights(*(torch.tensor(matrix, dtype=self.precision) for matrix in maps))

    def fingerprint(self) -> str:
        """A hash of the shape, the weights and every part, with the source of a user's parts."""
        # Saved fields hold this hash, so it leaves out what no synthetic model has.
        shape = {name: size for name, size in vars(self.architecture).items() if name != "sinks"}
        settings = (Architecture, shape), self.norm, self.mlp, self.positional
        return fingerprint((settings, self.embeddings, self.weights, self.heads))

    def device_of(self, layer: int) -> torch.device:
        return self.device

    def token_embeddings(self) -> Tensor:
        return self.embeddings

    def embed(self, tokens: Tensor) -> Tensor:
        self._require_ids(tokens)
        residual = torch.embedding(self.embeddings, tokens)
        if self.positional:
            index = np.arange(self.architecture.width)
            rates = 100.0 ** (-(index - index % 2) / len(index))
            waves = np.sin(np.outer(np.arange(tokens.shape[1]), rates) + index % 2 * np.pi / 2)
            residual += torch.from_numpy(self.positional * waves).to(residual)
        return residual

    def block(
        self, layer: int, residual: Tensor, tokens: Tensor, attend: Attend = own_output
    ) -> Tensor:
        self._require_ids(tokens)
        weights, inputs = self.weights[layer], self._normed(residual)
        pattern = PlantedPattern(layer, self._logits[layer], tokens, inputs)
        values = (inputs @ weights.values).unflatten(2, (self.architecture.heads, -1))
        outputs = attend(Attention(pattern, values.permute(2, 0, 1, 3), self.backend))
        residual = (outputs.permute(1, 2, 0, 3).flatten(2) @ weights.output).add_(residual)
        if self.mlp:
            hidden = (self._normed(residual) @ weights.up).relu_()
            residual = residual.add(hidden @ weights.down, alpha=self.mlp)
        if not residual.sum().isfinite():
            raise AttnfieldError(
                f"the residual stream blew up in layer {layer}: turn the norm on, or lower mlp"
            )
        return residual

    def forward(self, tokens: Tensor | np.ndarray) -> Tensor:
        """The residual after the last block, [B, T, w].

        Args:
            tokens: ids, [B, T].
        """
        return run_blocks(self, torch.as_tensor(tokens))

    def values_only(self) -> Self:
        return self

    def output_maps(self, layer: int) -> Tensor:
        return self.weights[layer].output.unflatten(0, (self.architecture.heads, -1))

    def output_scale(self, layer: int, outputs: Tensor) -> None:
        return None

    def _normed(self, residual: Tensor) -> Tensor:
        return layer_norm(residual, residual.shape[-1:]) if self.norm else residual

    def _require_ids(self, tokens: Tensor) -> None:
        """The Numba loops index their tables without bounds checks."""
        ids, vocabulary = tokens.numpy(), self.architecture.vocabulary
        if ids.ndim != 2 or not ids.size or ids.min() < 0 or ids.max() >= vocabulary:
            raise AttnfieldError(
                f"tokens must be [windows, context] ids from 0 to {vocabulary - 1}"
            )


def _by_layer(heads: Head | Sequence, layers: int | None) -> list[list[Head]]:
    listed: list = [heads] if isinstance(heads, Head) else list(heads)
    if all(isinstance(head, Head) for head in listed):
        listed = [listed] * counted("layers", 1 if layers is None else layers, sizes.LAYERS)
    for layer in listed:
        if not (isinstance(layer, Sequence) and layer and all(isinstance(h, Head) for h in layer)):
            raise AttnfieldError("heads must be a Head, a list of them, or one list for each layer")
    if layers not in (None, len(listed)):
        raise AttnfieldError(f"layers is {layers}, but heads lists {len(listed)}")
    if len({len(layer) for layer in listed}) > 1:
        raise AttnfieldError("heads must list equally many for every layer")
    return [list(layer) for layer in listed]
