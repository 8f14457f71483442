"""How a compact field's coded tensors are named, and read so that the maths sees an ordinary field.

A tensor is decoded when it is first used, and the three largest only where they are read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from attnfield.fields.codecs import Fill, Proportions, Rows, Signed
from attnfield.fields.low_rank import Masses, MassReader, Weights
from attnfield.fields.tree import Readers, flatten, rebuild, under
from attnfield.theory.core.model import Architecture
from attnfield.theory.field.context_kernel import ContextKernel
from attnfield.theory.field.corpus_kernel import CorpusKernel
from attnfield.theory.field.mean_field import LayerField, MeanField

Codec = Rows | Proportions | Signed | Weights | Masses

_CODECS = {codec.__name__.lower(): codec for codec in get_args(Codec)}
_decoded_from = WeakTensorKeyDictionary()
"""For each decoded tensor, its code and its count of edits, so that saving it loses no more."""


@dataclass
class Decoder:
    """Reads a coded tensor. What it decodes outlives the call, so never in inference mode."""

    code: Any
    check: Callable[[Tensor], Tensor] = lambda tensor: tensor

    @torch.inference_mode(False)
    def __call__(self) -> Tensor:
        tensor = self.check(self.code.decode())
        _decoded_from[tensor] = self.code, tensor._version
        vars(self).pop("_partial", None)
        return tensor

    @torch.inference_mode(False)
    def at(self, rows: Tensor) -> Tensor:
        """The whole tensor's shape, with `rows` decoded. The others take no memory until then."""
        tensor, fill, filled = self._partial
        if new := set(rows.flatten().tolist()) - filled:
            fill(torch.tensor(sorted(new), device=tensor.device))
            filled |= new
        return tensor

    @cached_property
    def _partial(self) -> tuple[Tensor, Fill, set[int]]:
        tensor, fill = self.code.filler()
        return self.check(tensor), fill, set()


class _CodedKernel(CorpusKernel):
    """Once the table has been read whole, or replaced, that is used."""

    def table_rows(self, head: int, classes: Tensor | slice) -> Tensor:
        source = super().table_rows if "table" in vars(self) else self._reader.rows
        return source(head, classes)

    def table_diagonal(self) -> Tensor:
        return super().table_diagonal() if "table" in vars(self) else self._reader.diagonal()

    @cached_property
    def _reader(self) -> MassReader:
        return MassReader(vars(self)["_masses"])


class _CodedLayer(LayerField):
    """Once a part has been read whole, or replaced, that is used. Until then it is on the CPU."""

    def values_for(self, rows: Tensor) -> Tensor:
        decoder = self._decoder("values")
        return self.values if decoder is None else decoder.at(rows)

    def context_for(self, classes: Tensor) -> ContextKernel:
        decoder = self._decoder("context")
        if decoder is None:
            return self.context
        # Two threads may be given different tensors, so the shared kernel holds neither.
        return replace(vars(self)["_partial_context"], pair=decoder.at(classes))

    def _decoder(self, part: str) -> Decoder | None:
        reader = None if part in vars(self) else vars(self)["_large"][part]
        return reader if isinstance(reader, Decoder) else None


def mean_field_of(readers: Readers, architecture: Architecture, **given: Any) -> MeanField:
    """The field whose tensors `readers` give, apart from the parts `given`."""
    field = rebuild(MeanField, readers, architecture=architecture, **given)
    if any(isinstance(read, Decoder) for read in readers.values()):
        for number in field.layers:
            prefix = f"layers.{number}."
            field.layers[number] = _coded_layer(under(prefix, readers), prefix)
    return field


def _coded_layer(readers: Readers, prefix: str) -> LayerField:
    parts = {
        "_large": {
            "values": readers[f"{prefix}values"],
            "context": readers[f"{prefix}context.pair"],
        },
        "_partial_context": rebuild(ContextKernel, readers, f"{prefix}context."),
    }
    if isinstance(table := readers[f"{prefix}corpus.table"], Decoder):
        parts["corpus"] = rebuild(_CodedKernel, readers, f"{prefix}corpus.", _masses=table.code)
    return rebuild(_CodedLayer, readers, prefix, **parts)


def decoding(readers: Readers) -> Readers:
    """With the parts `NAME/CODEC.PART` of each coded tensor replaced by a reader of `NAME`."""
    whole = {name: read for name, read in readers.items() if "/" not in name}
    coded: dict[tuple[str, str], Readers] = {}
    for stored, read in readers.items():
        if stored not in whole:
            name, _, below = stored.partition("/")
            codec, _, part = below.partition(".")
            coded.setdefault((name, codec), {})[part] = read
    for (name, codec), parts in coded.items():
        whole[name] = Decoder(rebuild(_CODECS[codec], parts))
    return whole


def coded_parts(field: MeanField) -> Iterator[tuple[str, Tensor | Codec]]:
    """Each tensor or, unless it has been edited, the code that it comes from. None is decoded."""
    for name, part in flatten(field, leave=Decoder):
        if isinstance(part, Decoder):
            yield name, part.code
        else:
            code, version = _decoded_from.get(part, (None, None))
            yield name, code if code is not None and part._version == version else part


def stored_tensors(name: str, part: Tensor | Codec) -> Iterator[tuple[str, Tensor]]:
    """What a file holds of one of the `coded_parts`."""
    codec = type(part).__name__.lower()
    return flatten(part, name if isinstance(part, Tensor) else f"{name}/{codec}.")
