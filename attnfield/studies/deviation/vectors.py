"""δ in bulk: scores, vectors and attention for many prompts, heads and places, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import psutil
import torch
from torch import Tensor
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.inputs.heads import Heads, chosen_heads
from attnfield.inputs.places import Positions, as_places
from attnfield.inputs.prompts import (
    Batch,
    Prompt,
    checked_prompts,
    prompt_batches,
    prompts_meta,
    read_examples,
)
from attnfield.result import Result
from attnfield.runtime.entry import entry_point
from attnfield.theory.analysis.deviation import Energies, Terms, energies, split_terms
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.scores import ScoreSums, shares
from attnfield.theory.analysis.unseen_values import UnseenValues
from attnfield.theory.core.blocks import attentions
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.patterns import chosen_rows
lazy from attnfield.figures.deviation import plot_head_map


@entry_point
@dataclass(repr=False)
class DeviationVectors(Result):
    """Rows: prompt, layer, head, that prompt's score, and each term's share.

    Tensors are indexed by `heads` and then by the N rows of `sites`: prompt by prompt, each
    chosen position. They are on the CPU.
    """

    heads: list[tuple[int, int]]
    """Each (layer, head), in order."""
    sites: pd.DataFrame
    """prompt, position, place, token, and whether the fit never saw its type (unseen)."""
    scores: np.ndarray
    """The score of each prompt and head, [prompts, heads]."""
    in_head_space: dict[str, Tensor]
    """total, routing, values and interaction, before W_O: each [heads, N, d]."""
    output_maps: Tensor
    """W_O, [heads, d, w]"""
    attention: Tensor
    """A, [heads, N, T], with T the longest prompt's length."""
    expected: Tensor
    """Â, in the shape of `attention`."""

    @cached_property
    def delta(self) -> Tensor:
        """δ W_O, [heads, N, w]"""
        return self.term("total")

    def term(self, name: str) -> Tensor:
        """One term of δ W_O, [heads, N, w].

        Args:
            name: "total", "routing", "values" or "interaction".
        """
        if name not in self.in_head_space:
            raise AttnfieldError(f"a term is one of {', '.join(self.in_head_space)}, not {name!r}")
        return self.in_head_space[name] @ self.output_maps

    def arrays(self) -> dict[str, np.ndarray]:
        """Everything by name, as `numpy.savez` takes it. The terms are after W_O."""
        sites = {name: np.array(column.tolist()) for name, column in self.sites.items()}
        terms = {name: self.term(name).numpy() for name in self.in_head_space}
        weights = {"attention": self.attention.numpy(), "expected": self.expected.numpy()}
        return {"heads": np.array(self.heads), "scores": self.scores, **sites, **terms, **weights}

    def plot(self, ax: Axes | None = None) -> Axes:
        """A map of each head's mean score.

        Args:
            ax: where to draw. By default, a new figure.
        """
        means = self.to_frame().groupby(["layer", "head"], as_index=False).score.mean()
        return plot_head_map(means, ax)


@entry_point
def deviation_vectors(
    field: FieldLike | BoundField,
    prompts: Any,
    *,
    heads: Heads = None,
    positions: Positions = None,
    **options: Unpack[ModelOptions],
) -> DeviationVectors:
    """Each prompt's scores, with δ, its terms, A and Â at the chosen heads and positions.

    Args:
        field: a field or its path.
        prompts: whatever `Prompts` takes, windows of ids, or a tokenizer's output.
        heads: each is (layer, head), "5.1", a whole layer, or a result's row. By default all.
        positions: by default all. Each is an index, the name of a place, or a piece of the text.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> vectors = af.deviation_vectors(field, prompts, heads="3.0,3.1,4.2", positions=-1)
        >>> vectors.delta.shape  # heads, prompts, width
        torch.Size([3, 2, 128])
    """
    places, prompts = as_places(positions), checked_prompts(prompts)
    bound = bind(field, **options)
    if not (chosen := chosen_heads(bound.field.mean_field, heads)):
        raise AttnfieldError("the list of heads is empty")
    examples = read_examples(bound, prompts)
    marked = [example.at(places) for example in examples]
    tables = _Tables(bound, chosen, marked)
    for batch in prompt_batches(bound.model, marked, "Measuring deviation"):
        tables.add(batch)

    pairs = [(layer, head) for layer in chosen for head in chosen[layer]]
    score, *sums = tables.by_prompt
    columns = {"score": score, **shares(Energies(*sums))}
    listed = {name: table.tolist() for name, table in columns.items()}
    rows = [
        {"prompt": p, "layer": layer, "head": head, **{k: v[n][p] for k, v in listed.items()}}
        for p in range(len(examples))
        for n, (layer, head) in enumerate(pairs)
    ]
    ids = np.concatenate([prompt.ids[list(prompt.marked)] for prompt in marked])
    names = [example.place_names(len(example.ids)) for example in examples]
    sites = pd.DataFrame(
        [(p, at, names[p][at]) for p, prompt in enumerate(marked) for at in prompt.marked],
        columns=["prompt", "position", "place"],
    )
    types = bound.field.mean_field.types
    sites["token"] = bound.labels(ids.tolist())
    sites["unseen"] = (types.row_of_id.cpu()[ids] >= types.seen).numpy()
    total, routing, interaction = tables.terms
    terms = {"total": total, "routing": routing, "values": total - routing}
    return DeviationVectors(
        {**prompts_meta(bound, examples), "tokens": len(sites)},
        rows,
        pairs,
        sites,
        columns["score"].T.numpy(),
        {**terms, "interaction": interaction},
        torch.cat([tables.maps[layer][chosen[layer]].cpu() for layer in chosen]),
        *tables.weights,
    )


class _Tables:
    """The result's tensors, filled in batch by batch."""

    def __init__(self, bound: BoundField, chosen: dict[int, list[int]], prompts: Sequence[Prompt]):
        longest = max(len(prompt.ids) for prompt in prompts)
        bound.field.mean_field.require_length(longest)
        self.model, self.field, self.chosen = bound.model, bound.mean_field, chosen
        self.prompts, self.unseen = prompts, UnseenValues(self.model, self.field, max(chosen))
        self.maps = {layer: self.model.output_maps(layer) for layer in chosen}
        self.metrics = {layer: maps @ maps.mT for layer, maps in self.maps.items()}
        self.first_sites = np.cumsum([0, *(len(prompt.marked) for prompt in prompts)])
        shape, dtype = (sum(map(len, chosen.values())), self.first_sites[-1]), self.model.precision
        size = (
            shape[0]
            * shape[1]
            * dtype.itemsize
            * (4 * self.field.architecture.head_dim + 2 * longest)
        )
        if size > psutil.virtual_memory().available:
            raise AttnfieldError(
                f"{shape[0]:,} heads at {shape[1]:,} positions need {size / 1e9:,.1f} GB, "
                "which is more than is free: choose fewer heads or positions"
            )
        self.terms = torch.zeros(3, *shape, self.field.architecture.head_dim, dtype=dtype)
        self.weights = torch.zeros(2, *shape, longest, dtype=dtype)
        self.by_prompt = torch.zeros(1 + len(Energies._fields), shape[0], len(prompts)).double()
        """The score, and then the sum of each of the energies."""
        fitted = {layer: self.field.layers[layer] for layer in chosen}
        self._scores = ScoreSums(replace(self.field, layers=fitted), len(prompts))

    @torch.no_grad()
    def add(self, batch: Batch) -> None:
        model, (indices, tokens, marked) = self.model, batch
        expectation = Expectation(model, self.field, tokens, self.unseen)
        windows, queries = marked.cpu().nonzero().T
        sites = np.concatenate([np.arange(*self.first_sites[n : n + 2]) for n in indices])
        first, length, by_layer = 0, tokens.shape[1], []
        for layer, attention in enumerate(attentions(model, tokens, max(self.chosen) + 1)):
            if not (heads := self.chosen.get(layer)):
                continue
            rows = slice(first, first := first + len(heads))
            terms = split_terms(attention, expectation, layer)
            if (scale := model.output_scale(layer, terms.output)) is not None:
                terms = Terms(*(term * scale[..., None] for term in terms))
            by_layer.append(torch.stack(energies(terms, self.metrics[layer], model.backend)))
            found = torch.stack([term[:, windows, queries][heads] for term in terms[:3]])
            self.terms[:, rows, sites] = found.cpu()
            patterns = attention.pattern, expectation.pattern(layer)
            for table, pattern in zip(self.weights, patterns, strict=True):
                weights = chosen_rows(pattern, heads, windows, queries)
                table[rows, sites, :length] = weights.to(table)
        found = torch.stack(by_layer, 1)
        scores = self._scores.add(indices, tokens, marked, Energies(*found))
        sums = torch.cat([scores[None], (found * marked).sum(-1)]).cpu()
        parts = [sums[:, row, heads] for row, heads in enumerate(self.chosen.values())]
        self.by_prompt[..., indices] = torch.cat(parts, 1)
