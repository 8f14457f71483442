"""A field together with the model that it is about to be used on, checked to match."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

from attnfield.corpus.overlap import overlap
from attnfield.fields.field import Field, load
from attnfield.models.source import Device, DType, ModelSource, open_model
from attnfield.models.tokenizer import Tokenizer
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Model
from attnfield.theory.core.windows import PADDING, Windows, batches
from attnfield.theory.field.mean_field import MeanField
from attnfield.theory.field.placed import placed

IN_SAMPLE = 0.05
"""The share of a text that, if it was fitted to, labels its scores. Boilerplate gives less."""

type FieldLike = Field | str | os.PathLike[str]


class ModelOptions(TypedDict, total=False):
    """Keywords of every call that uses a field. By default the field's own model is used."""

    model: Any
    """A Hub name, a folder or a loaded model."""
    tokenizer: Any
    """That of a loaded `model`, or one in place of a named model's own."""
    revision: str | None
    """A branch, tag or commit on the Hub."""
    device: Device
    """Where a named model runs. By default CUDA, if it is present."""
    dtype: DType
    """Of a named model's weights. By default the field's."""
    allow_other_weights: bool
    """Accept a model that the field was not fitted on. The result's `meta` then says so."""


@dataclass
class BoundField:
    field: Field
    source: ModelSource
    allow_other_weights: bool

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds and checks its model again."""
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @cached_property
    def other_weights(self) -> bool:
        difference = self.source.difference(self.field.meta)
        if difference and not self.allow_other_weights:
            raise AttnfieldError(
                f"the field was fitted on other weights or settings ({self.field.meta['model']}) "
                f"than this model: {difference}. Pass the fitted model or adapter with --model, or "
                "to compare the two use --allow-other-weights (allow_other_weights=True)"
            )
        return difference is not None

    @cached_property
    def model(self) -> Model:
        self.other_weights  # noqa: B018 (the check)
        model, fitted = self.source.model, self.field.mean_field.architecture
        if replace(model.architecture, max_context=fitted.max_context) != fitted:
            raise AttnfieldError(
                f"the model's shape is not that of the field's ({self.field.meta['model']})"
            )
        return model

    @cached_property
    def mean_field(self) -> MeanField:
        return placed(self.field.mean_field, self.model)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        own, source = self.field.source, self.source
        # A model in memory is opened afresh for each call, and its tokenizer need not be.
        tokenizer = (
            own if own and not source.by_name and own.reads_as(source) else source
        ).tokenizer
        fitted = self.field.meta["tokenizer_fingerprint"]
        if fitted is not None and tokenizer.fingerprint != fitted:
            raise AttnfieldError(
                f"the field was fitted with another tokenizer (that of {self.field.meta['model']})"
            )
        return tokenizer

    @property
    def decoder(self) -> Any:
        """The model, where it has to give logits."""
        return self.model and self.source.decoder

    def labels(self, ids: Sequence[int]) -> list[str]:
        return replace(self.field, source=self.source).labels(ids)

    def meta(self, scored: Windows | None = None) -> dict[str, Any]:
        """The labels that every result carries, and those of the text that it is `scored` on."""
        meta = {
            "model": self.source.identity()["model"],
            "fitted_model": self.field.meta["model"],
            "fitted_corpus": self.field.meta["corpus"],
            "dtype": self.source.identity()["dtype"],
            "other_weights": self.other_weights,
            "model_has_hooks": self.source.has_hooks(),
        }
        if calibration := self.field.meta.get("calibration"):
            meta["calibrated_on"] = calibration["corpus"]
            meta["calibrated_on_other_weights"] = calibration["other_weights"]
        if scored is None:
            return meta
        share = overlap(self.field.text_sketch, scored)
        if share > IN_SAMPLE:
            logging.getLogger("attnfield").warning(
                f"{share:.0%} of this text was fitted to: the scores are in-sample, not held out"
            )
        real = sum(int((tokens != PADDING).sum()) for tokens in batches(scored, 1 << 18))
        tokens = real - len(scored) * self.field.mean_field.types.has_start
        return {**meta, "tokens": tokens, "overlap": share, "in_sample": share > IN_SAMPLE}


def bind(field: FieldLike | BoundField, **options: Unpack[ModelOptions]) -> BoundField:
    """Find the model for `field`. Its weights are loaded and checked on first use.

    Args:
        field: A field, or its path.
        **options: Which model, by default the field's own. A named one runs in the field's dtype.
    """
    if unknown := set(options) - set(ModelOptions.__annotations__):
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    if isinstance(field, BoundField) and not options:
        return field
    field = field.field if isinstance(field, BoundField) else field
    field = field if isinstance(field, Field) else load(field)
    allow_other_weights = options.pop("allow_other_weights", False)
    start_token = field.mean_field.architecture.start_token
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "model" not in given:
        own = field.own_source()
        # A model in memory is opened afresh, since its weights may have changed.
        given = {"model": own} if own.by_name and not given else {**own.options, **given}
    elif not isinstance(given["model"], str | os.PathLike) and field.source is not None:
        given.setdefault("tokenizer", field.source.options.get("tokenizer"))
    if isinstance(given["model"], str | os.PathLike) and given.get("dtype") is None:
        given["dtype"] = field.meta["dtype"]
    return BoundField(field, open_model(**given, start_token=start_token), allow_other_weights)
