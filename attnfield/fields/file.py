"""A mean field as named tensors in a safetensors file. docs/file-format.md lists them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from attnfield.corpus.overlap import Sketch
from attnfield.fields.decoding import Decoder, coded_parts, decoding, mean_field_of, stored_tensors
from attnfield.fields.header import header_for, read_header
from attnfield.fields.location import with_absolute_folder, with_relative_folder
from attnfield.fields.migrations import migrate
from attnfield.fields.tree import Readers, rebuild
from attnfield.runtime.atomic import replacing
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Architecture
from attnfield.theory.core.type_table import TypeTable
from attnfield.theory.field.mean_field import MeanField


def write_field(path: Path, field: MeanField, sketch: Sketch, meta: dict[str, Any]) -> None:
    stored = (*stored_tensors(*part) for part in coded_parts(field))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in stored}
    tensors["sketch.bins"] = torch.tensor(sketch.bins)
    tensors["sketch.limit"] = torch.tensor(sketch.limit)
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, header_for(with_relative_folder(meta, path), checksums))
    except SafetensorError as error:
        raise AttnfieldError(f"cannot write {path}: {error}") from error


def read_field(path: Path) -> tuple[MeanField, Sketch, dict[str, Any]]:
    """The tensors are mapped from the file. Each is read, and checked, when it is first used."""
    meta, checksums = read_header(path)

    def checked(name: str, tensor: Tensor) -> Tensor:
        if checksums is not None and _checksum(tensor) != checksums[name]:
            raise AttnfieldError(f"{path} is damaged: {name} fails its checksum")
        return tensor

    try:
        readers: Readers = {
            name: partial(checked, name, tensor) for name, tensor in load_file(path).items()
        }
        readers, meta = migrate(readers, meta)
        sketch = Sketch(readers["sketch.bins"]().numpy(), int(readers["sketch.limit"]()))
        return _mean_field(path, decoding(readers), meta), sketch, with_absolute_folder(meta, path)
    except (KeyError, TypeError) as error:
        raise AttnfieldError(f"{path} is damaged: it lacks {error}") from error


def _checksum(tensor: Tensor) -> str:
    """Of the type and shape too, which say what the bytes mean."""
    digest = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.").encode())
    digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _mean_field(path: Path, readers: Readers, meta: dict[str, Any]) -> MeanField:
    """The Numba loops check no bounds, so what they index by and into is checked here."""
    shape = meta["architecture"]
    shape = Architecture(**{**shape, "sliding_windows": tuple(shape["sliding_windows"])})
    types, layers = rebuild(TypeTable, readers, "types."), meta["settings"]["layers"]

    def require(fits: object) -> None:
        if not fits:
            raise AttnfieldError(f"{path} is damaged: its tables do not fit together")

    def of_size(size: tuple[int, ...], tensor: Tensor) -> Tensor:
        require(tensor.shape == (shape.heads, *size))
        return tensor

    ids, length = shape.vocabulary + 1, meta["context"]
    require(types.classes.shape == (ids,) and ((types.ids >= 0) & (types.ids < ids)).all())
    classes = types.class_count
    require(((types.classes >= 0) & (types.classes < classes)).all())
    sizes = {
        "context.pair": (classes, classes),
        "context.offset": (2 * length - 1,),
        "context.own": (classes,),
        "context.start": (classes,),
        "context.start_by_position": (length,),
        **({"context.nowhere": (classes,)} if shape.sinks else {}),
    }
    names = {f"layers.{layer}.{part}": sizes[part] for layer in layers for part in sizes}
    readers = readers | {
        name: _then(readers[name], partial(of_size, names[name])) for name in names
    }
    field = mean_field_of(readers, shape, types=types)
    require(list(field.layers) == layers and field.context == length)
    return field


def _then(read: Callable[[], Tensor], check: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    return replace(read, check=check) if isinstance(read, Decoder) else lambda: check(read())
