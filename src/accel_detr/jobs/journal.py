"""A JSON Lines file of results that survives being cut off at any byte.

A hidden file beside it holds the run's settings, so that a resumed run cannot mix in results of another kind.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from accel_detr.errors import InputError
from accel_detr.jobs.files import changed_setting, exclusive, replacing, writing

_LINE_START = b'{"image": '
_FORMAT = 1


class Journal(contextlib.ExitStack):
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        super().__init__()
        self.path = path
        self._settings = {"format": _FORMAT, **settings}
        self._settings_path = path.with_name(f".{path.name}.settings")
        self._whole_bytes = 0
        self._file: BinaryIO

    def lock(self) -> None:
        self.enter_context(exclusive(self.path))

    def check_settings(self) -> None:
        if change := changed_setting(self._settings_path, self._settings):
            raise InputError(
                f"{self.path} was begun with {change}. Resume with the same, or start again with --overwrite."
            )

    def records(self) -> Iterator[dict[str, Any]]:
        """The whole lines. A last one that was cut off is passed over."""
        self._whole_bytes = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                torn = line.rstrip(b"\0")  # a power cut can leave zeros
                if not line.endswith(b"\n") and torn[: len(_LINE_START)] == _LINE_START[: len(torn)]:
                    return
                if line.strip():
                    yield self._parse(line, number)
                self._whole_bytes += len(line)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            record = json.loads(line)
            if (
                line.endswith(b"\n")
                and isinstance(record["image"], str)
                and ("detections" in record or record["error"])
            ):
                return record
        raise InputError(f"Line {number} of {self.path} is not a result of ours. Remove it, or choose another output.")

    def begin(self) -> None:
        """Keeps what `records` has read, and drops the rest."""
        with writing(self.path):
            self._file = self.enter_context(self.path.open("ab", buffering=0))
            if self.path.stat().st_size > self._whole_bytes:
                self._file.truncate(self._whole_bytes)
        with replacing(self._settings_path) as scratch:
            scratch.write_text(json.dumps(self._settings))

    def append(self, line: str) -> None:
        data = line.encode() + b"\n"
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]

    def finish(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())
