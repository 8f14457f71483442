"""Results kept on disk under a hash of all that they depend on, so that no work is done twice."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
lazy from huggingface_hub import try_to_load_from_cache

from attnfield import __version__
from attnfield.runtime.atomic import require_writable, write_text
from attnfield.runtime.model_files import ADAPTER_CONFIG, adapter_base, model_files


def cached(folder: Path | None, name: str, settings: Any, compute: Callable[[], Any]) -> Any:
    """`compute()`, or what it gave before. Both it and `settings` must fit in JSON."""
    if folder is None:
        return compute()
    key = json.dumps([__version__, settings], sort_keys=True)
    path = folder / f"{name}-{xxhash.xxh3_64_hexdigest(key.encode())}.json"
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except OSError, ValueError, RecursionError:
        require_writable(path, overwrite=True)
    write_text(path, text := json.dumps(compute()))
    return json.loads(text)


def model_state(name: str, revision: str | None = None) -> list[Any]:
    """What tells a model from every other without loading it. Call it once its config is read.

    For a folder it is a hash of each file, and for a Hub name the commit. An adapter's has its
    base model's too.
    """
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    if folder.is_dir():
        state: list[Any] = [[path.name, _file_hash(path)] for path in model_files(folder)]
        adapter: Any = folder / ADAPTER_CONFIG
    else:
        config, adapter = (
            try_to_load_from_cache(name, file, revision=revision)
            for file in ("config.json", ADAPTER_CONFIG)
        )
        state = [name, *(Path(at).parent.name for at in (config, adapter) if isinstance(at, str))]
    if isinstance(adapter, str | Path) and (base := adapter_base(Path(adapter))):
        state += model_state(*base)
    return state


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
