"""Reads files of labels, within limits of size and nesting."""

import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_detr.common.text import MAX_LIST_BYTES, check_is_list, encoding_of
from accel_detr.errors import InputError, one_line

MAX_BYTES = 8 * 10**9
#: Of one image's labels.
MAX_TEXT_BYTES = 16 * 10**6
_QUOTES = "\u201c\u201d\u201e\u00ab\u00bb"
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]+")


class Document(NamedTuple):
    content: Any
    encoding: str


def read_text(file: Path, limit: int = MAX_TEXT_BYTES, is_list: bool = False) -> Document:
    """The errors leave the file's name to the caller."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise InputError(f"it is not a file of at most {limit / 1e6:g} MB")
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read ({one_line(error)})") from None
    if is_list:
        check_is_list(data)
    return Document(data.decode(encoding := encoding_of(data), "replace"), encoding)


def lines_of(file: Path, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """Return the lines that are not empty, each with its number."""
    return _numbered_lines(read_text(file, limit).content)


def lines_of_list(file: Path) -> list[tuple[int, str]]:
    """Return the same for a list of images, which may be far longer."""
    return _numbered_lines(read_text(file, MAX_LIST_BYTES, is_list=True).content)


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    stripped = (line.strip(" \t\xa0\ufeff\x1a") for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """For a file that all others depend on."""
    try:
        yield
    except InputError as fault:
        raise InputError(f"Cannot use {file}: {str(fault).rstrip('.')}. Correct that file.") from None


def check_json_size(file: Path) -> None:
    """Refuse a file that is too large, or a large one that was never written to its end, without reading it."""
    size = file.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"{file} is larger than {MAX_BYTES / 1e9:g} GB. Split it, or export it without masks.")
    if size > MAX_TEXT_BYTES:
        with file.open("rb") as opened:
            opened.seek(-16, os.SEEK_END)
            if not any(opened.read()):
                raise InputError(f"{file} ends in zeros, as a copy that was cut off does. Copy or export it again.")


def read_json(file: Path, slimmed: Callable[[dict[str, Any]], Any] | None = None) -> Document:
    """`slimmed` replaces each object as soon as it is parsed, so that what it drops never piles up."""
    try:
        check_json_size(file)
        text, encoding = _read_escaped(file)
        return Document(json.loads(text, object_hook=slimmed), encoding)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the annotations {file} ({one_line(error)}). Check the path.") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply. Export it again.") from None
    except MemoryError:
        raise InputError(f"{file} does not fit in memory. Split it, or export it without masks.") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON ({one_line(error).partition(';')[0]}). Export it again.") from None


def _read_escaped(file: Path) -> tuple[str, str]:
    """As ASCII. A single other letter would make Python hold the whole text in two or four bytes a letter."""
    data = file.read_bytes()
    stream = io.TextIOWrapper(io.BytesIO(data), encoding := encoding_of(data), errors="replace")
    parts = [
        part if part.isascii() else _BEYOND_ASCII.sub(lambda letters: json.dumps(letters[0])[1:-1], part)
        for part in iter(partial(stream.read, 2**22), "")
    ]
    del data, stream
    return "".join(parts), encoding


def check_names(file: Path, encoding: str, names: Iterable[str]) -> list[str]:
    """Nothing in a file proves that it is in Windows-1252. Names that cannot be are refused, and the rest shown."""
    doubtful = [] if encoding.lower().startswith("utf") else [name for name in names if not name.isascii()]
    for name in doubtful:
        as_utf8 = name.encode(encoding, "replace").decode(errors="replace")
        if "\ufffd" not in as_utf8 or re.fullmatch(r"[^a-zA-Z]{3,}", name.strip(_QUOTES + " 0123456789")):
            raise InputError(
                f"{file} is not valid UTF-8 throughout, and in the encoding {encoding} it has the class {name!r}. "
                "Save all of it as UTF-8."
            )
    return [
        f"{file} is not UTF-8, and was read in the encoding {encoding}. If the class {name!r} is misspelt, "
        "save the file as UTF-8"
        for name in doubtful[:1]
    ]
