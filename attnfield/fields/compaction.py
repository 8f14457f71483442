"""Making a field compact: which tensor gets which codec."""

import torch
from torch import Tensor

from attnfield.fields.codecs import Proportions, Rows, Signed
from attnfield.fields.decoding import Codec, coded_parts, decoding, mean_field_of, stored_tensors
from attnfield.fields.low_rank import Masses, Weights
from attnfield.fields.tree import Readers
from attnfield.theory.core.progress import track
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.core.type_table import TypeTable
from attnfield.theory.field.mean_field import MeanField

LEAST_NUMBERS = 2**14
"""A smaller tensor is kept as it is."""


@torch.no_grad()
def compacted(field: MeanField) -> MeanField:
    """The field on the CPU, with each large tensor coded. One that is already coded stays so."""
    types = map_tensors(field.types, Tensor.cpu)
    readers: Readers = {}
    for name, part in track(list(coded_parts(field)), "Compacting"):
        coded = _encode(name, part.cpu(), types) if isinstance(part, Tensor) else part
        readers |= {stored: tensor.cpu for stored, tensor in stored_tensors(name, coded)}
    return mean_field_of(decoding(readers), field.architecture)


def _encode(name: str, tensor: Tensor, types: TypeTable) -> Codec | Tensor:
    if tensor.numel() < LEAST_NUMBERS:
        return tensor
    class_counts = types.pool(types.counts.float())
    # A type's error counts as often as the type occurs. The start is in every window.
    counts = torch.cat([types.counts, torch.ones(types.class_count)])
    by_count = 1.2 / counts.sqrt()
    by_count[: int(types.has_start)] = 0
    match name.split("."):
        case ["inputs"]:
            return Rows.of(tensor, by_count[: types.seen] / 2)
        case ["centroids"]:
            return Rows.of(tensor, by_count[: tensor.shape[1]], axis=1)
        case ["layers", layer, "values"]:
            # The first layer's values vary so little with the context that errors stand out.
            return Rows.of(tensor, by_count / 4 if layer == "0" else by_count)
        case ["layers", _, "class_outputs"]:
            return Rows.of(tensor, torch.full((len(tensor),), 0.4))
        case ["layers", _, "context", "pair"]:
            return Weights.of(tensor, class_counts)
        case ["layers", _, "corpus", "table"] | ["controls", _, _, "table"]:
            return Masses.of(tensor, class_counts)
        case ["layers", _, "corpus", "own" | "start" | "share"]:
            return Proportions.of(tensor)
        case ["layers", _, "corpus", "copies"]:
            return Signed.of(tensor)
    return tensor
