"""What the figures of one model share: its weights, its two texts and its field."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import attnfield as af
from attnfield.fields.binding import BoundField, bind
from attnfield.inputs.tokenised import TokenisedCorpus
from attnfield.models.source import ModelSource
from attnfield.runtime.result_cache import model_state
from attnfield.theory.core.windows import digest


@dataclass
class FittedModel:
    """No weights are read, and nothing is fitted, until a figure needs it."""

    name: str
    source: ModelSource
    fitted: TokenisedCorpus
    held_out: TokenisedCorpus
    seed: int

    @cached_property
    def key(self) -> list[Any]:
        """Hashes of the model's files and of the very ids that it reads, and its precision."""
        ids = [digest(text.windows()) for text in (self.fitted, self.held_out)]
        return [model_state(self.name), ids, self.source.identity()["dtype"]]

    @cached_property
    def bound(self) -> BoundField:
        return bind(af.fit(self.source, self.fitted, seed=self.seed))

    def part_of(self, text: TokenisedCorpus, tokens: int) -> TokenisedCorpus:
        """At most so many `tokens` of `text`, as whole documents, which intervals rest on."""
        windows = max(1, tokens // text.tokens_per_window)
        return text if windows >= text.window_count else text.split(windows, self.seed)[1]
