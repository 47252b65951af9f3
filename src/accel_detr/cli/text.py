"""Shows users' text on a terminal."""

import sys
import unicodedata


def printable(text: str) -> str:
    """Control characters, and those that the terminal's encoding lacks, are spelt out."""
    plain = "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)
