"""Which heads a user means, and groups of them that are replaced alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, NamedTuple

from attnfield.inputs.places import Place, Positions, as_places
from attnfield.theory.analysis.substitution import Mode
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.field.mean_field import MeanField

type Heads = int | str | Iterable[tuple[int, int] | int | str | Mapping[str, Any]] | None


@dataclass(frozen=True)
class Group:
    """Heads that are replaced alike. Where groups overlap, the later one holds.

    Args:
        heads: each is (layer, head), "5.1", a whole layer, or a result's row. By default all.
        but: heads to leave out of those.
        mode: by default the call's. "intact" exempts the heads from earlier groups.
        positions: indices, names of places or pieces of the text. By default the call's.

    Examples:
        >>> groups = [af.Group(but="3.0", mode="pattern"), af.Group("3.0", mode="zero")]
        >>> result = af.substitution_losses(field, prompts, heads=groups)
        >>> [row["mode"] for row in result.rows]
        ['intact', 'pattern+zero']
    """

    heads: Heads = None
    _: KW_ONLY
    but: Heads = None
    mode: Mode | None = None
    positions: Positions = None


class Choice(NamedTuple):
    """A group, checked against a field."""

    mode: Mode
    heads: dict[int, list[int]]
    places: Sequence[Place] | None


def as_groups(heads: Heads | Group | Iterable[Group], but: Heads) -> list[Group]:
    """A call's `heads` and `but`, which may already be groups."""
    items: Any = [heads] if isinstance(heads, Group) else _items(heads)
    is_group = [isinstance(item, Group) for item in items or ()]
    if not any(is_group):
        return [Group(items, but=but)]
    if not all(is_group) or but is not None:
        raise AttnfieldError("with groups, put all heads and each `but` inside a Group")
    return items


def choose(field: MeanField, group: Group, mode: Mode, positions: Positions) -> Choice:
    """`mode` and `positions` serve where the group has none of its own."""
    spared = chosen_heads(field, () if group.but is None else group.but)
    heads = {
        layer: kept
        for layer, some in chosen_heads(field, group.heads).items()
        if (kept := [head for head in some if head not in spared.get(layer, ())])
    }
    places = as_places(positions if group.positions is None else group.positions)
    return Choice(group.mode or mode, heads, places)


def chosen_heads(field: MeanField, heads: Heads) -> dict[int, list[int]]:
    """Heads by layer. An item is (layer, head), "5.1", a row or a whole layer. None is all."""
    chosen: dict[int, set[int]] = {}
    for item in field.layers if (items := _items(heads)) is None else items:
        layer, *within = _numbers(item)
        for head in within or range(field.architecture.heads):
            field.require_head(layer, head)
            chosen.setdefault(layer, set()).add(head)
    return {layer: sorted(chosen[layer]) for layer in sorted(chosen)}


def _items(heads: Any) -> list[Any] | None:
    if heads is None:
        return None
    if isinstance(heads, str):
        return list(heads.split(","))
    if hasattr(heads, "iterrows"):
        return heads.to_dict("records")
    is_pair = isinstance(heads, tuple) and len(heads) == 2 and isinstance(heads[0], Integral)
    is_row = isinstance(heads, Mapping)
    return [heads] if is_pair or is_row or not isinstance(heads, Iterable) else list(heads)


def _numbers(item: object) -> list[int]:
    # A float is refused, since 5.1 and 5.10 are one number and two heads.
    parts: Any = item.split(".") if isinstance(item, str) else item
    if isinstance(item, Mapping):
        parts = item.get("layer"), item.get("head")
    try:
        numbers = [int(str(part)) for part in (parts if isinstance(parts, Iterable) else [parts])]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2):
        raise AttnfieldError(f"{item!r} is not a head: write '5.1' or (5, 1), or 5 for a layer")
    return numbers
