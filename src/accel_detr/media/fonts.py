"""Finds a font that has a label's letters."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache, lru_cache

from accel_detr.common.text import one_plain_line


@lru_cache(4096)
def lettering(label: str, label_id: int) -> tuple[str, str]:
    """Return the text to draw for a label, and its font's file.

    A letter that no font has becomes "?", and the id is added.
    """
    text = one_plain_line(label)
    needed, best, lacking = {*text, *"0123456789. "}, "", None
    for font in _fonts():
        missing = {letter for letter in needed if ord(letter) not in _letters_of(font)}
        if lacking is None or len(missing) < len(lacking):
            best, lacking = font, missing
        if not missing:
            return text, font
    return "".join("?" if letter in (lacking or ()) else letter for letter in text) + f" #{label_id}", best


def _fonts() -> Iterator[str]:
    """Yield the font files to try, first matplotlib's for Latin, Greek and Cyrillic.

    The machine's own are searched only if that lacks some letters.
    """
    import matplotlib

    yield os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    yield from _installed()


@cache
def _installed() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    fonts = (font for font in findSystemFonts() if "LastResort" not in font)  # which has a box for every letter
    return sorted(fonts, key=lambda font: ("Sans" not in font, "Regular" not in font, font))


@lru_cache(8)
def _letters_of(font: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with contextlib.suppress(OSError, RuntimeError):  # damaged, or of bitmaps alone
        face = FT2Font(font)
        if face.scalable:
            return frozenset(face.get_charmap())
    return frozenset()
