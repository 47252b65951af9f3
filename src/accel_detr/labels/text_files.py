"""Reads files of labels, within limits of size and nesting."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_detr.common.text import MAX_LIST_BYTES, NOT_UNICODE, check_is_list, decoded
from accel_detr.errors import InputError, one_line

MAX_BYTES = 8 * 10**9
#: The largest size of a file with one image's labels.
MAX_TEXT_BYTES = 16 * 10**6
_START_BYTES = 2**16


def read_bytes(file: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's contents. The errors leave its name to the caller."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise InputError(f"it is not a file of at most {limit / 1e6:g} MB")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read ({one_line(error)})") from None


def read_text(file: Path, limit: int = MAX_TEXT_BYTES) -> str:
    return decoded(read_bytes(file, limit))


def start_of(file: Path) -> str:
    """Return the start of a file as text, to tell its kind by. Empty if it cannot be read."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        return ""
    with file.open("rb") as opened:
        return decoded(opened.read(_START_BYTES), errors="replace")


def lines_of(file: Path, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """Return the lines that are not empty, each with its number."""
    return _numbered_lines(read_text(file, limit))


def lines_of_list(file: Path) -> list[tuple[int, str]]:
    """Return the numbered, non-empty lines of a list of images, which may be far longer than a label file."""
    data = read_bytes(file, MAX_LIST_BYTES)
    check_is_list(data)
    return _numbered_lines(decoded(data))


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    stripped = (line.strip(" \t\xa0\ufeff\x1a") for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Add the file's name to an `InputError` raised inside the block. Use it for a file that all others depend on."""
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


def read_json(file: Path, slimmed: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file, raising `InputError` if that fails.

    `slimmed` replaces each object as soon as it is parsed, so that what it drops never piles up.
    """
    try:
        check_json_size(file)
        return json.loads(file.read_bytes(), object_hook=slimmed)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the annotations {file} ({one_line(error)}). Check the path.") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply. Export it again.") from None
    except MemoryError:
        raise InputError(f"{file} does not fit in memory. Split it, or export it without masks.") from None
    except UnicodeDecodeError:
        raise InputError(f"Cannot use {file}: {NOT_UNICODE}.") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON ({one_line(error).partition(';')[0]}). Export it again.") from None
