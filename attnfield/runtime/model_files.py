"""The files that a model is loaded from, found without transformers."""

import json
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".txt", ".model", ".jinja", ".py")


def model_files(folder: Path) -> list[Path]:
    """Those that loading the model in `folder` may read."""
    return sorted(f for f in folder.iterdir() if f.suffix in _MODEL_SUFFIXES and f.is_file())


def adapter_base(config: Path) -> tuple[str, str | None] | None:
    """The name and revision of the other model that an adapter's `config` names, if it does.

    A file that cannot be read names none. Loading the adapter says what is wrong with it.
    """
    try:
        settings = json.loads(config.read_text(encoding="utf-8"))
        base = settings["base_model_name_or_path"]
        is_other = base and Path(base).resolve() != config.parent.resolve()
    except OSError, ValueError, KeyError, TypeError, RecursionError:
        return None
    return (base, settings.get("revision")) if is_other else None
