"""One head's K as a labelled table, and what each of its entries rests on."""

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from attnfield.models.tokenizer import START_LABEL
from attnfield.theory.field.mean_field import MeanField
from attnfield.theory.field.pooling import pooled_entries


def kernel_matrix(
    field: MeanField, layer: int, head: int, rows: Tensor, labels: list[str]
) -> pd.DataFrame:
    """K among `rows` [N] of the type table, with the `attrs` that `pooled_entries` reads."""
    field.require_head(layer, head)
    types, kernel = field.types, field.layers[layer].corpus
    mass = kernel.matrix(head, rows, rows, types).cpu().numpy()
    frame = pd.DataFrame(mass, pd.Index(labels, name="query"), pd.Index(labels, name="key"))
    class_sizes = types.pool(torch.ones_like(types.counts))[types.class_of_row[rows]].tolist()
    frame.attrs = {
        "pooled_types": [name for name, size in zip(labels, class_sizes, strict=True) if size > 1],
        "measured_queries": [START_LABEL] * (types.has_start and field.architecture.causal),
        "measured_keys": [START_LABEL] * types.has_start,
        "measured_diagonal": kernel.copies is not None,
    }
    return frame


def kernel_entries(
    field: MeanField, layer: int, head: int, rows: Tensor, labels: list[str]
) -> pd.DataFrame:
    """The N² entries of `kernel_matrix`, query by query."""
    matrix, types = kernel_matrix(field, layer, head, rows, labels), field.types
    pooled, of_type = pooled_entries(matrix), types.counts[rows].cpu().numpy()
    of_class = types.pool(types.counts)[types.class_of_row[rows]].cpu().numpy()
    return pd.DataFrame(
        {
            "query": matrix.index.repeat(len(labels)),
            "key": labels * len(labels),
            "mass": matrix.to_numpy().ravel(),
            "pooled": pooled.ravel(),
            "query_tokens": np.where(pooled, of_class[:, None], of_type[:, None]).ravel(),
            "key_tokens": np.where(pooled, of_class, of_type).ravel(),
        }
    )
