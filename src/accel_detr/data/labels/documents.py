"""Reads a JSON file of labels, within limits of size and nesting."""

import io
import json
import re
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_detr.common.text import encoding_of
from accel_detr.errors import InputError, one_line

MAX_BYTES = 8 * 10**9
_QUOTES = "\u201c\u201d\u201e\u00ab\u00bb"
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]+")


class Document(NamedTuple):
    content: Any
    encoding: str


def read_json(file: Path, slimmed: Callable[[dict[str, Any]], Any] | None = None) -> Document:
    """`slimmed` replaces each object as soon as it is parsed, so that what it drops never piles up."""
    try:
        status = file.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size > MAX_BYTES:
            raise InputError(f"{file} is larger than {MAX_BYTES / 1e9:g} GB. Split it, or export it without masks.")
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
