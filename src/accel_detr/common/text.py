"""Users' text: read from their files, and shown on a terminal."""

import json
import sys
import unicodedata

from accel_detr.errors import InputError

#: The limits on a text file that lists images.
MAX_LIST_BYTES, MAX_LIST_LINES, MAX_LINE_BYTES = 500 * 10**6, 20 * 10**6, 2**16
NOT_UNICODE = "it is not text in UTF-8 or UTF-16; save it as UTF-8"


def decoded(data: bytes, errors: str = "strict") -> str:
    """Return text in UTF-8, UTF-16 or UTF-32, told apart as for JSON. The error does not name the file."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError:
        raise InputError(NOT_UNICODE) from None


def check_is_list(data: bytes) -> None:
    """Refuse what can be no list of names, before it is decoded. The error leaves the file's name to the caller."""
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LIST_LINES:
        raise InputError(f"it has more than {MAX_LIST_LINES:,} lines")
    for end in range(MAX_LINE_BYTES, len(data), MAX_LINE_BYTES):
        block = data[end - MAX_LINE_BYTES : end]
        if b"\n" not in block and b"\r" not in block:
            raise InputError(f"it has a line of more than {MAX_LINE_BYTES:,} bytes, which is no file's name")


def printable(text: str) -> str:
    """Return the text as one line, escaping control characters and those that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return one_plain_line(text).encode(encoding, "backslashreplace").decode(encoding)


def one_plain_line(text: str) -> str:
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)
