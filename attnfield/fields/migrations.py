"""Bring the contents of an older field file up to the current format, one version at a time.

A part that an older version lacks needs no step here, if its dataclass makes it optional.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from attnfield.corpus.overlap import Sketch
from attnfield.fields.tree import Readers

type Meta = dict[str, Any]

_MOST_VERSION_1_HASHES = 2**16


def migrate(readers: Readers, meta: Meta) -> tuple[Readers, Meta]:
    """The named tensors and `meta` of a file, as the current version would hold them.

    `meta["format_version"]` goes on saying what the file was.
    """
    for version, step in _STEPS.items():
        if meta["format_version"] <= version:
            readers, meta = step(dict(readers), meta)
    return readers, meta


def _from_version_1(readers: Readers, meta: Meta) -> tuple[Readers, Meta]:
    """Its sketch was the smallest hashes themselves, from which text can be recovered."""
    hashes = readers.pop("text_sketch")().numpy().view(np.uint64)
    limit = int(hashes[-1]) + 1 if len(hashes) == _MOST_VERSION_1_HASHES else 2**64
    sketch = Sketch.of_hashes(hashes, limit)
    readers["sketch.bins"] = partial(torch.tensor, sketch.bins)
    readers["sketch.limit"] = partial(torch.tensor, sketch.limit)
    return readers, meta


_STEPS: dict[int, Callable[[Readers, Meta], tuple[Readers, Meta]]] = {1: _from_version_1}
