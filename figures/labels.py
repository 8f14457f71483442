"""Any token as text that matplotlib draws literally, with no missing glyph."""

import unicodedata
from functools import cache
from typing import Any

from matplotlib import font_manager

# matplotlib ships the first; the others are used for CJK where they are installed.
_FAMILIES = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "Microsoft YaHei",
    "Arial Unicode MS",
)


@cache
def _installed_families() -> tuple[str, ...]:
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    return tuple(family for family in _FAMILIES if family in installed)


@cache
def _has_glyph(family: str, character: str) -> bool:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return font_manager.get_font(path).get_char_index(ord(character)) != 0


def _drawable(character: str) -> bool:
    # A lone combining mark would land on its neighbour.
    if not character.isprintable() or unicodedata.combining(character):
        return False
    return any(_has_glyph(family, character) for family in _installed_families())


def needs_second_font(text: str) -> bool:
    """Whether `text` has a character that only one of the CJK fonts draws."""
    return any(_drawable(each) and not _has_glyph(_FAMILIES[0], each) for each in set(text))


def token_font() -> dict[str, Any]:
    """Text keywords for the fonts that `token_label` counts on."""
    return {"fontfamily": list(_installed_families()), "usetex": False, "parse_math": True}


def token_label(token: object, *, limit: int = 20, show_spaces: bool = True) -> str:
    r"""`token` in about `limit` characters: ␣ for a space, `\n` or `\u4e2d` for the undrawable.

    Draw it with `**token_font()`.
    """
    text = str(token).replace(" ", "␣") if show_spaces else str(token)
    label = ""
    for character in text:
        shown = character if _drawable(character) else character.encode("unicode_escape").decode()
        if len(label) + len(shown) > limit:
            label += "…"
            break
        label += shown
    # A legend drops labels that start with an underscore.
    guard = "\N{ZERO WIDTH SPACE}" if label.startswith("_") else ""
    return guard + label.replace("$", r"\$") or "∅"


def plain_label(name: object, limit: int = 40) -> str:
    """The name of a series as literal text, in about `limit` characters."""
    return token_label(name, limit=limit, show_spaces=False)
