"""The corpus kernel, K[s, t] = E[ Σ_j A_ij · 1(τ_j = t) | τ_i = s ], in factored form."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnfield.theory.core.attention_sums import AttentionSums
from attnfield.theory.core.placement import beside
from attnfield.theory.core.ratio import ratio
from attnfield.theory.core.type_table import TypeTable

if TYPE_CHECKING:
    from attnfield.theory.backends import Backend

_NEARLY_ALL = 0.999


@dataclass(frozen=True)
class CorpusKernel:
    """K[s, t] = same[s]·1(t = s) + start[s]·1(t = start) + rest[s]·table[c(s), c(t)]·share[t].

    same = own + copies, and rest = 1 - same - start. K[s, s] and K[s, start] are always the
    measured values, and with one class to a type all of K is.
    """

    own: Tensor
    """[R, H]"""
    start: Tensor
    """[R, H]"""
    share: Tensor
    """[S, H], a type's part of the mass that its class receives."""
    table: Tensor
    """[H, C, C], with rows that sum to 1, less any mass on no token."""
    copies: Tensor | None = None
    """[R, H], a pooled type's mass on its other copies, less what `table` gives them: signed."""

    @classmethod
    def from_sums(
        cls, sums: AttentionSums, types: TypeTable, totals: Tensor, nowhere: Tensor | None = None
    ) -> CorpusKernel:
        """`totals` [S] is the whole mass that each type's queries gave out, and `nowhere` [H, C]
        what each class gave to no token. `sums.pair` is overwritten with the table."""
        heads, device, dtype = sums.heads, sums.pair.device, sums.pair.dtype

        def per_query(mass: Tensor) -> Tensor:
            table = mass.new_zeros(len(types.class_of_row), heads)
            table[: types.seen] = mass.T / totals.to(mass)[:, None]
            return types.fill_class_means(table).to(dtype)

        classes = types.class_of_row[: types.seen].to(device)
        is_pooled = types.pool(torch.ones_like(classes))[classes] > 1
        copies = sums.copies * is_pooled
        received = (sums.received - copies).clamp_min(0).T.contiguous()
        by_class = types.pool(received)
        share = ratio(received, by_class[classes])
        table, within = sums.pair, sums.pair.diagonal(0, 1, 2)
        within.sub_(types.pool(copies.T.contiguous()).T.to(dtype)).clamp_min_(0)
        # A class that never gave mass to an ordinary key attends as the average query does.
        average, given = ratio(by_class, by_class.sum(0)).T, table.sum(2)
        if nowhere is not None:
            given += nowhere
        table /= given.clamp_min(torch.finfo(dtype).tiny)[..., None]
        silent_heads, silent_classes = (given < torch.finfo(dtype).tiny).nonzero().T
        table[silent_heads, silent_classes] = average[silent_heads].to(dtype)
        own, start, copies = per_query(sums.own), per_query(sums.start), per_query(copies)
        # Solves own + x + (1 - own - start - x)·p = own + copies, with p the table's part.
        seen, p = slice(types.seen), (within.T[classes] * share * is_pooled[:, None]).to(dtype)
        p = p.clamp_max(_NEARLY_ALL)
        copies[seen] = (copies[seen] - (1 - own - start)[seen] * p) / (1 - p)
        return cls(own, start, share.to(dtype), table, copies)

    def same(self, rows: Tensor) -> Tensor:
        """[N, H], the weight of the rows' own values, apart from their part in a class's."""
        return self.own[rows] if self.copies is None else self.own[rows] + self.copies[rows]

    def table_rows(self, head: int, classes: Tensor | slice) -> Tensor:
        """`table[head, classes]`, to be read only. A compact field need decode no more."""
        table = self.table[head]
        return table[classes] if isinstance(classes, slice) else table.index_select(0, classes)

    def table_diagonal(self) -> Tensor:
        """[H, C], to be read only."""
        return self.table.diagonal(0, 1, 2)

    def class_outputs(self, values: Tensor, types: TypeTable, backend: Backend) -> Tensor:
        """Σ_c table[a, c] · v_c, where v_c = Σ_{t in c} share[t] · v[t].

        values [S, Hv, d] -> [C, H, d]. A kernel of one head serves every value head.
        """
        pooled = types.pool_weighted(values, self.share)
        return backend.matmul(self.table, pooled.transpose(0, 1)).transpose(0, 1).contiguous()

    def outputs(self, rows: Tensor, values: Tensor, start_value: Tensor, pooled: Tensor) -> Tensor:
        """(K @ v)[rows], [N, H, d].

        `values` [N, Hv, d] are the rows' own, `start_value` is [Hv, d], and `pooled` [N, H, d]
        holds the `class_outputs` of the rows' classes. It is overwritten with the result.
        """
        count, heads, size = pooled.shape
        own, start = self.same(rows), self.start[rows]
        groups = len(start_value) if own.shape[1] > 1 else 1
        own, start = own.view(count, groups, -1, 1), start.view(count, groups, -1, 1)
        grouped = pooled.view(count, len(start_value), -1, size).mul_(1 - own - start)
        grouped.addcmul_(own, values[:, :, None]).addcmul_(start, start_value[:, None])
        return grouped.view(count, heads, size)

    def apply(self, values: Tensor, types: TypeTable, backend: Backend) -> Tensor:
        """K @ v over the types seen, [S, Hv, d] -> [S, H, d]."""
        if self.own.device != values.device:
            return beside(self.own, values.device, self.apply, values, types, backend)
        rows = torch.arange(types.seen, device=values.device)
        by_class = self.class_outputs(values, types, backend)
        pooled = by_class.index_select(0, types.class_of_row[rows])
        return self.outputs(rows, values, values[0], pooled)

    def matrix(self, head: int, queries: Tensor, keys: Tensor, types: TypeTable) -> Tensor:
        """One head's K between rows of the type table, [queries, keys]. Keys must be seen."""
        if self.own.device != queries.device:
            return beside(self.own, queries.device, self.matrix, head, queries, keys, types)
        own, start = self.same(queries)[:, head, None], self.start[queries, head, None]
        between = self.table_rows(head, types.class_of_row[queries])
        between = between.index_select(1, types.class_of_row[keys])
        ordinary = (1 - own - start).clamp_min(0) * between * self.share[keys, head]
        return (
            ordinary.addcmul_(own, queries[:, None] == keys)
            .addcmul_(start, keys == 0)
            .clamp_min_(0)
        )
