"""Writes files whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from accel_detr.errors import AccelDetrError, one_line


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AccelDetrError(
            f"Cannot write {target} ({error.strerror or one_line(error)}). Make room or choose another place; "
            "--resume goes on from here."
        ) from None


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the target's place if all goes well."""
    scratch = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
