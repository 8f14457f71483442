"""Everything that a fit measures."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Architecture
from attnfield.theory.core.placement import beside, rows_of
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.core.type_table import Labels, TypeTable
from attnfield.theory.field.class_chain import ClassChain
from attnfield.theory.field.context_kernel import ContextKernel
from attnfield.theory.field.corpus_kernel import CorpusKernel
from attnfield.theory.field.kernel_noise import KernelNoise


@dataclass(frozen=True)
class BaselineNoise:
    """What a score's interval needs. The errors are jackknife terms, one for each group of
    documents: their squares add up to the variance of the baseline's logarithm."""

    held_out_errors: Tensor
    """[H, G + 1, bands]. The last term is what no jackknife sees: bands that the text hardly
    reached, and where the windows were cut."""
    fitted_errors: Tensor | None
    """[H, G', bands], if the fitted text had a part in the baseline."""
    dimensions: Tensor
    """[H], (tr Σ)² / tr Σ², with Σ the second moment of δ W_O on ordinary text."""


@dataclass(frozen=True)
class LayerField:
    """One layer's kernels and means."""

    corpus: CorpusKernel
    context: ContextKernel
    values: Tensor
    """v̄, [R, Hv, d]"""
    class_outputs: Tensor
    """[C, H, d], the part of K @ v̄ that depends on the query's class alone."""
    mean_output: Tensor
    """[H, d], over all text."""
    by_offset: Tensor
    """[H, 2T - 1], the mean of A_ij at index j - i + T - 1, without the start token."""
    baseline: Tensor
    """[H, T], the mean of ‖δ W_O‖² at each position of ordinary text that was not fitted."""
    noise: BaselineNoise | None = None
    explained: Tensor | None = None
    """[H], the share of the output's variance on that text which the mean field accounts for."""
    kernel_noise: KernelNoise | None = None

    def values_for(self, rows: Tensor) -> Tensor:
        """`values`, to be read at `rows` alone. A compact field need decode no others."""
        return self.values

    def context_for(self, classes: Tensor) -> ContextKernel:
        """`context`, for queries of these `classes` alone."""
        return self.context


@dataclass(frozen=True)
class Controls:
    """One-head kernels made from the token ids alone."""

    uniform: CorpusKernel
    cooccurrence: CorpusKernel


@dataclass(frozen=True)
class MeanField:
    """A model's mean field on a corpus. Rows of per-type tables follow `types`."""

    architecture: Architecture
    types: TypeTable
    inputs: Tensor
    """[S, w], each type's mean input to the first block."""
    centroids: Tensor
    """[blocks, F, w], measured after each block. No prediction reads them."""
    layers: dict[int, LayerField]
    controls: dict[int, Controls]
    """By sliding window, with 0 for none."""
    chain: ClassChain | None = None
    """What the closure draws its windows from."""
    value_prior: Tensor | None = None
    """A scalar: as how many tokens a rare type's predicted value counts, beside its own mean."""

    @property
    def context(self) -> int:
        return next(iter(self.layers.values())).baseline.shape[1]

    @property
    def baselines(self) -> Tensor:
        """[layers, H, T]"""
        return torch.stack([layer.baseline for layer in self.layers.values()])

    @property
    def depth(self) -> int:
        """The number of blocks up to the last fitted one."""
        return max(self.layers) + 1

    @property
    def unbroken_depth(self) -> int:
        """The number of blocks before the first that was not fitted."""
        return next(layer for layer in range(self.depth + 1) if layer not in self.layers)

    def layer(self, layer: int) -> LayerField:
        if layer not in self.layers:
            fitted = ", ".join(map(str, self.layers))
            raise AttnfieldError(f"the field has no layer {layer}: its layers are {fitted}")
        return self.layers[layer]

    def require_head(self, layer: int, head: int) -> None:
        heads = self.architecture.heads
        if not (0 <= layer < self.architecture.layers and 0 <= head < heads):
            raise AttnfieldError(
                f"head {layer}.{head} does not exist: the model has layers 0 to "
                f"{self.architecture.layers - 1} and heads 0 to {heads - 1}"
            )
        self.layer(layer)

    def require_length(self, length: int) -> None:
        if length > self.context:
            raise AttnfieldError(
                f"the input has {length} tokens with its start token, but the field was "
                f"fitted on windows of {self.context}: shorten it, or fit with a larger --context"
            )

    def labels(self, tokens: Tensor) -> Labels:
        """The rows and classes of a batch of windows, [B, T]."""
        self.require_length(tokens.shape[1])
        return self.types.labels(tokens, self.architecture.causal)

    def kernel_outputs(self, layer: int, rows: Tensor, values: Tensor) -> Tensor:
        """(K @ v̄)[rows], [N, H, d], given the rows' own `values` [N, Hv, d]."""
        fitted = self.layers[layer]
        pooled = rows_of(fitted.class_outputs, self.types.class_of_row[rows])
        parts = rows, values, fitted.values_for(rows.new_zeros(1))[0], pooled
        return beside(fitted.class_outputs, rows.device, fitted.corpus.outputs, *parts)

    def to(self, device: torch.device, precision: torch.dtype) -> MeanField:
        """The field where a model can use it. Tensors that already are there are shared."""
        sample = next(iter(self.layers.values())).by_offset
        if (sample.device, sample.dtype) == (device, precision):
            return self  # Whose tensors, if it was loaded, stay unread until they are used.
        return map_tensors(
            self, lambda t: t.to(device, precision if t.is_floating_point() else t.dtype)
        )
