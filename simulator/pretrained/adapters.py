"""A folder or Hub repository that holds a PEFT adapter, and names the model that it adapts."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import ADAPTER_CONFIG_NAME, cached_file
lazy from peft import PeftModel

from attnfield.simulator.pretrained.failures import explained
from attnfield.simulator.pretrained.structure import require_describable_adapter
from attnfield.theory.core.errors import AttnfieldError

_WHOLE_MODEL = ("model*.safetensors", "pytorch_model*.bin")


class Adapter(NamedTuple):
    name: str
    revision: str | None
    base: str
    base_revision: str | None
    has_tokenizer: bool

    def applied_to(self, model: Any, vocabulary: int) -> Any:
        """`model` with the adapter, unmerged, and with as many ids as it was trained with."""
        with explained("adapter", self.name, self.revision), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # They would stay random.
            if vocabulary > (known := len(model.get_input_embeddings().weight)):
                model.resize_token_embeddings(vocabulary, mean_resizing=False)
                # Where the adapter does not set the new rows, every load must still be the same.
                for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                    table.weight.data[known:] = 0
            return PeftModel.from_pretrained(model, self.name, revision=self.revision)


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """None unless `name` holds an adapter without the weights that it adapts."""

    def file(called: str) -> str | None:
        try:
            return cached_file(name, called, revision=revision)
        except OSError, ValueError:
            return None

    if any(any(Path(name).glob(pattern)) for pattern in _WHOLE_MODEL):
        return None
    if (not Path(name).is_dir() and file("config.json")) or not (path := file(ADAPTER_CONFIG_NAME)):
        return None
    with explained("adapter", name, revision):
        try:
            from peft import PeftConfig
        except ImportError:
            raise AttnfieldError(f"{name!r} is a PEFT adapter: pip install peft") from None
        config = PeftConfig.from_peft_type(**json.loads(Path(path).read_text(encoding="utf-8")))
    require_describable_adapter(config)
    if not config.base_model_name_or_path:
        raise AttnfieldError(f"the adapter {name!r} names no base model: pass the loaded model")
    has_tokenizer = file("tokenizer_config.json") is not None
    return Adapter(name, revision, config.base_model_name_or_path, config.revision, has_tokenizer)
