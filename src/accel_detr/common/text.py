"""Users' text: read from their files, and shown on a terminal."""

import sys
import unicodedata

import chardet

# Among all the encodings that it knows, a few names in much ASCII are too little for chardet to choose rightly.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905


def encoding_of(data: bytes) -> str:
    """As editors and shells save text: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    return chardet.detect(data, max_bytes=max(1, len(data)), include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def printable(text: str) -> str:
    """One line. Control characters, and those that the terminal's encoding lacks, are spelt out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return one_plain_line(text).encode(encoding, "backslashreplace").decode(encoding)


def one_plain_line(text: str) -> str:
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)
