"""One prompt's deviation, token by token. Each view runs the model again when it is asked for."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from attnfield.fields.binding import BoundField
from attnfield.runtime.entry import entry_point
from attnfield.theory.analysis import metrics
from attnfield.theory.analysis.deviation import Energies, batch_energies, deviations, output_metrics
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.rollout import rollout_depth
from attnfield.theory.analysis.scores import shares
from attnfield.theory.analysis.substitution import Edit, Mode, Substituted, require_mode
from attnfield.theory.core.blocks import AttendByLayer, attentions, block_outputs, intact
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.model import Attention
from attnfield.theory.core.patterns import head_matrix
from attnfield.theory.core.ratio import ratio


@entry_point
class PromptDetail:
    """One prompt of a `Deviation`, token by token. Position 0 is the start token."""

    def __init__(self, bound: BoundField, ids: np.ndarray):
        self._bound, self._model, self._field = bound, bound.model, bound.mean_field
        self._ids = torch.tensor(ids, device=self._model.device)[None]
        self._expectation = Expectation(self._model, self._field, self._ids)
        self.unseen = self._expectation.unseen[0].cpu().numpy()
        """Whether the fit never saw each token's type."""

    @cached_property
    def tokens(self) -> list[str]:
        """The text of each position."""
        ids = self._ids[0].tolist()
        if self._field.types.has_start:
            ids[0] = self._field.architecture.vocabulary
        return self._bound.labels(ids)

    @cached_property
    def _energies(self) -> Energies:
        found = batch_energies(self._expectation, output_metrics(self._model, self._field))
        return Energies(*(part[:, :, 0].cpu() for part in found))

    @cached_property
    def scores(self) -> np.ndarray:
        """‖δ W_O‖² over its baseline, [layers, H, T]. The start token has none."""
        baselines = self._field.baselines[..., : self._ids.shape[1]].cpu()
        scores = ratio(self._energies.total, baselines).numpy()
        scores[..., : int(self._field.types.has_start)] = np.nan
        return scores

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer, head and token."""
        layer, head, position = np.indices(self.scores.shape).reshape(3, -1)
        measures = {"score": self.scores, **shares(self._energies), "energy": self._energies.total}
        frame = pd.DataFrame(
            {
                "layer": np.array(list(self._field.layers))[layer],
                "head": head,
                "position": position,
                "token": np.array(self.tokens, dtype=object)[position],
                "unseen": self.unseen[position],
                **{name: np.asarray(table).ravel() for name, table in measures.items()},
            }
        )
        return frame[position >= self._field.types.has_start].reset_index(drop=True)

    def vectors(self, layer: int, head: int) -> dict[str, Tensor]:
        """δ W_O ("total") and its terms in the residual stream, each [T, w].

        Args:
            layer: the head's layer, from 0.
            head: its number in that layer.
        """
        self._field.require_head(layer, head)
        terms = next(terms for index, terms in deviations(self._expectation) if index == layer)
        output_map = self._model.output_maps(layer)[head]
        found = {name: (part[head, 0] @ output_map).cpu() for name, part in terms._asdict().items()}
        return {**found, "values": found["total"] - found["routing"]}

    def attention(self, layer: int, head: int) -> tuple[Tensor, Tensor]:
        """One head's real and expected attention, (A, Â), each [T, T].

        Args:
            layer: the head's layer, from 0.
            head: its number in that layer.
        """
        self._field.require_head(layer, head)
        real = next(found for index, found in self._attentions() if index == layer)
        both = real.pattern, self._expectation.pattern(layer)
        actual, expected = (head_matrix(pattern, head)[0] for pattern in both)
        return actual, expected

    def keys(self, layer: int, head: int, position: int = -1) -> pd.DataFrame:
        """The keys of one query, from the most over-attended to the most neglected.

        Args:
            layer: the head's layer, from 0.
            head: its number in that layer.
            position: the query's. By default, the last.
        """
        length = len(self.tokens)
        if not -length <= position < length:
            raise AttnfieldError(f"position {position} is outside a prompt of {length} tokens")
        actual, expected = (matrix[position].numpy() for matrix in self.attention(layer, head))
        columns = {"position": range(length), "token": self.tokens, "unseen": self.unseen}
        frame = pd.DataFrame(
            {**columns, "actual": actual, "expected": expected, "excess": actual - expected}
        )
        visible = position % length + 1 if self._field.architecture.causal else length
        return frame[:visible].sort_values("excess", ascending=False, ignore_index=True)

    def representations(self, mode: Mode = "context") -> tuple[Tensor, Tensor]:
        """(predicted, actual) after each block, each [blocks, T, w].

        Args:
            mode: how every head is replaced for the prediction, as in `substitute`. By default it
                uses nothing but the prompt's token types.
        """
        require_mode(mode)
        heads = dict.fromkeys(self._field.layers, range(self._field.architecture.heads))

        def run(attend: AttendByLayer) -> Tensor:
            layers = range(rollout_depth(self._field))
            states = list(block_outputs(self._model, self._ids, attend, layers))
            return torch.cat(states).to("cpu", self._model.precision)

        return run(Substituted(self._expectation, [Edit(mode, heads)])), run(intact)

    def geometry(self, mode: Mode = "context") -> pd.DataFrame:
        """Predicted against actual representation for each layer and token.

        The cosine is taken about the fitted text's mean representation at that layer.

        Args:
            mode: as in `representations`.
        """
        predicted, actual = self.representations(mode)
        first, types = int(self._field.types.has_start), self._field.types
        counts = types.counts[first : types.tracked].to(self._field.centroids)
        middle = (counts / counts.sum() @ self._field.centroids[: len(actual), first:]).cpu()[
            :, None
        ]
        cosine = torch.cosine_similarity(predicted - middle, actual - middle, dim=-1).tolist()
        error = metrics.relative_errors(predicted, actual).tolist()
        return pd.DataFrame(
            {
                "layer": layer + 1,
                "position": position,
                "token": self.tokens[position],
                "unseen": self.unseen[position],
                "cosine": cosine[layer][position],
                "relative_error": error[layer][position],
            }
            for layer in range(len(actual))
            for position in range(first, len(self.tokens))
        )

    @torch.no_grad()
    def _attentions(self) -> Iterator[tuple[int, Attention]]:
        for layer, attention in enumerate(attentions(self._model, self._ids, self._field.depth)):
            if layer in self._field.layers:
                yield layer, attention
