"""Which entries of a labelled table of K come from a class of several types."""

import numpy as np
lazy import pandas as pd


def pooled_entries(frame: pd.DataFrame) -> np.ndarray:
    """A mask of the table's shape. It goes by labels, so it holds for any part of the table.

    `frame.attrs` lists the `pooled_types`. Their rows and columns are pooled, but for the
    `measured_queries` and `measured_keys`, and for K[s, s] if `measured_diagonal`.
    """
    queries, keys, attrs = frame.index, frame.columns, frame.attrs
    types = attrs.get("pooled_types", [])
    pooled = queries.isin(types)[:, None] | keys.isin(types)
    pooled[queries.isin(attrs.get("measured_queries", []))] = False
    pooled[:, keys.isin(attrs.get("measured_keys", []))] = False
    if attrs.get("measured_diagonal"):
        pooled &= queries.to_numpy()[:, None] != keys.to_numpy()
    return pooled
