"""Attention mass, summed by what each weight lies on."""

from typing import NamedTuple

from torch import Tensor


class AttentionSums(NamedTuple):
    """A weight A_ij is mass on itself (j = i), on the start (j = 0), or else on an ordinary key."""

    pair: Tensor
    """[H, C, C], on ordinary keys, by the classes of query and key."""
    offset: Tensor
    """[H, 2T - 1], on ordinary keys, at index j - i + T - 1."""
    received: Tensor
    """[H, rows], on ordinary keys, by the key's type."""
    own: Tensor
    """[H, rows], on itself, by the query's type."""
    start: Tensor
    """[H, rows], on the start, by the query's type."""
    start_by_position: Tensor
    """[H, T]"""
    copies: Tensor
    """[H, rows], on ordinary keys of the query's own type. `pair` and `received` hold it too."""

    @property
    def heads(self) -> int:
        return len(self.own)

    def of_head(self, head: int) -> AttentionSums:
        return AttentionSums(*(table[head, None] for table in self))

    def nowhere(self, queries: Tensor) -> Tensor:
        """[H, C], the mass on no token, for sums whose rows are classes with `queries` [C] each."""
        return (queries - self.own - self.start - self.pair.sum(2)).clamp_min(0)
