"""Remembers what each image was when it was read, so that a resumed run notices one that has been replaced."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from accel_detr.runs.files import checksum


class Stamp(NamedTuple):
    size: int
    modified: int
    checksum: int | None
    #: How many lines a video has, once it is done.
    lines: int | None = None

    def fits(self, name: str) -> bool:
        """Tell whether the file still matches this stamp.

        A copy, which has a new time, matches. So does a file that is gone: nothing better can be had for it.
        """
        try:
            now = os.stat(name)
        except (OSError, ValueError):
            return True
        return now.st_size == self.size and (now.st_mtime_ns == self.modified or checksum(name) == self.checksum)

    def line(self, name: str) -> bytes:
        """Return the stamp as a JSON line. The line break comes first, so that it ends a line that was cut off."""
        return b"\n" + json.dumps([name, *self[: 3 if self.lines is None else 4]]).encode()


def stamp_of(name: str) -> Stamp | None:
    """Return the file's size, modification time and checksum, or None for a URL or a missing file."""
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, checksum(name))


def read_stamps(path: Path) -> dict[str, Stamp]:
    """Return the last stamp of each name."""
    stamps: dict[str, Stamp] = {}
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):
                name, *numbers = json.loads(line)
                stamps.pop(name, None)  # so that the latest spelling of a path comes last
                stamps[os.fspath(name)] = Stamp(*numbers)
    return stamps
