"""A field where a model can use it, with each layer's large tables on that layer's device."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfield.theory.core.model import Model
from attnfield.theory.core.trees import map_tensors
from attnfield.theory.field.mean_field import LayerField, MeanField

_LARGE = {"corpus", "context", "values", "class_outputs"}


def _put(model: Model, device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(device, model.precision if tensor.is_floating_point() else tensor.dtype)


def placed_layer(tables: LayerField, model: Model, layer: int) -> LayerField:
    """Its small tables, which are stacked across layers, are on the model's own device."""
    parts: dict[str, Any] = {}
    for part in fields(tables):
        device = model.device_of(layer) if part.name in _LARGE else model.device
        parts[part.name] = map_tensors(getattr(tables, part.name), partial(_put, model, device))
    return LayerField(**parts)


def _is_spread(field: MeanField) -> bool:
    return any(part.corpus.own.device != part.by_offset.device for part in field.layers.values())


def gathered(field: MeanField) -> MeanField:
    """On one device, for work that needs no model. Only the host has room for a spread field."""
    return map_tensors(field, Tensor.cpu) if _is_spread(field) else field


def placed(field: MeanField, model: Model) -> MeanField:
    """Tensors that already are in place are shared."""
    if not _is_spread(field) and all(
        model.device_of(layer) == model.device for layer in field.layers
    ):
        return field.to(model.device, model.precision)
    shared = map_tensors(replace(field, layers={}), partial(_put, model, model.device))
    return replace(shared, layers={n: placed_layer(t, model, n) for n, t in field.layers.items()})
