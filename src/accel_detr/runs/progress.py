"""The progress bar."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int | None, shown: bool, done: int = 0, unit: str = "image", **options: Any) -> Any:
    """Return a progress bar on stderr. A log file gets an update every 30 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total, initial=done, disable=not shown, unit=unit, mininterval=interval, maxinterval=60, **options
    )
