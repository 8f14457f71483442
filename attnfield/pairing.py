"""A field together with the model that it is about to be used on, checked to match."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

from attnfield.corpus import overlap
from attnfield.field import Field, load
from attnfield.subject import Device, DType, Subject, open_subject
from attnfield.text import Text, is_token_array, read_text
from attnfield.theory.errors import AttnfieldError
from attnfield.theory.mean_field import MeanField
from attnfield.theory.model import Model
from attnfield.theory.windows import Windows
from attnfield.tokenizer import Tokenizer

IN_SAMPLE = 0.05
"""The share of a text that, if it was fitted to, labels its scores. Boilerplate gives less."""

FieldLike = Field | str | os.PathLike[str]


class ModelOptions(TypedDict, total=False):
    """Keywords of every call that uses a field. By default the field's own model is used."""

    model: Any
    tokenizer: Any
    revision: str | None
    device: Device
    dtype: DType
    allow_other_weights: bool


@dataclass
class Pairing:
    field: Field
    subject: Subject
    allow_other_weights: bool

    @cached_property
    def other_weights(self) -> bool:
        fitted, settings = self.field.meta["behaviour"], self.subject.identity()["behaviour"]
        # Keys that one side lacks come from another version of transformers.
        changed = [key for key in fitted if settings.get(key, fitted[key]) != fitted[key]]
        differs = (
            bool(changed) or self.subject.fingerprint != self.field.meta["weights_fingerprint"]
        )
        if differs and not self.allow_other_weights:
            raise AttnfieldError(
                f"the field was fitted on other weights{''.join(f' or {key}' for key in changed)} "
                f"({self.field.meta['model']}); to compare "
                "this model with that field, use --allow-other-weights (allow_other_weights=True)"
            )
        return differs

    @cached_property
    def model(self) -> Model:
        self.other_weights  # noqa: B018 (the check)
        model, fitted = self.subject.model, self.field.mean_field.architecture
        if replace(model.architecture, max_context=fitted.max_context) != fitted:
            raise AttnfieldError(
                f"the model's shape is not that of the field's ({self.field.meta['model']})"
            )
        return model

    @cached_property
    def mean_field(self) -> MeanField:
        return self.field.mean_field.to(self.model.device, self.model.precision)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer, fitted = self.subject.tokenizer, self.field.meta["tokenizer_fingerprint"]
        if fitted is not None and tokenizer.fingerprint != fitted:
            raise AttnfieldError(
                f"the field was fitted with another tokenizer (that of {self.field.meta['model']})"
            )
        return tokenizer

    @property
    def decoder(self) -> Any:
        """The model, where it has to give logits."""
        return self.model and self.subject.decoder

    def labels(self, ids: Sequence[int]) -> list[str]:
        return replace(self.field, subject=self.subject).labels(ids)

    def read(
        self, corpus: Any, max_tokens: int | None, seed: int, context: int | None = None
    ) -> Text:
        """Windows as long as the fitted ones, or shorter."""
        fitted = self.field.mean_field.context
        if context is not None and context > fitted:
            raise AttnfieldError(f"--context {context} is longer than the field's {fitted}")
        if not is_token_array(corpus) and not isinstance(corpus, Text):
            self.tokenizer  # noqa: B018 (the check)
            context = context or fitted
        return read_text(corpus, self.subject, context, max_tokens, seed)

    def meta(self, scored: Windows | None = None) -> dict[str, Any]:
        """The labels that every result carries, and those of the text that it is `scored` on."""
        meta = {
            "model": self.subject.identity()["model"],
            "fitted_model": self.field.meta["model"],
            "fitted_corpus": self.field.meta["corpus"],
            "other_weights": self.other_weights,
            "model_has_hooks": self.subject.has_hooks(),
        }
        if scored is None:
            return meta
        share = overlap(self.field.text_sketch, scored)  # type: ignore[arg-type]
        if share > IN_SAMPLE:
            logging.getLogger("attnfield").warning(
                f"{share:.0%} of this text was fitted to: the scores are in-sample, not held out"
            )
        tokens = len(scored) * (scored.shape[1] - self.field.mean_field.types.has_start)
        return {**meta, "tokens": tokens, "overlap": share, "in_sample": share > IN_SAMPLE}


def pair(field: FieldLike | Pairing, **options: Unpack[ModelOptions]) -> Pairing:
    """Find the model for `field`. Its weights are loaded and checked on first use."""
    if unknown := set(options) - set(ModelOptions.__annotations__):
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    if isinstance(field, Pairing) and not options:
        return field
    field = field.field if isinstance(field, Pairing) else field
    field = field if isinstance(field, Field) else load(field)
    allow_other_weights = options.pop("allow_other_weights", False)
    given = {name: value for name, value in options.items() if value is not None}
    if "model" not in given:
        own = field.own_subject()
        # A model in memory is opened afresh, since its weights may have changed.
        subject = own if own.by_name and not given else open_subject(**{**own.options, **given})
    else:
        if not isinstance(given["model"], str | os.PathLike) and field.subject is not None:
            given.setdefault("tokenizer", field.subject.options.get("tokenizer"))
        subject = open_subject(**given)  # type: ignore[arg-type]
    if subject.is_pretrained:
        subject.start_token = field.mean_field.architecture.start_token
    return Pairing(field, subject, allow_other_weights)
