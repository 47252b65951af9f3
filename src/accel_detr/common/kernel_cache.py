"""Where compiled kernels are kept."""

import hashlib
import os
from pathlib import Path

from accel_detr.errors import KernelError


def root() -> Path:
    if chosen := os.environ.get("ACCEL_DETR_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "accel_detr"


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def check_building_is_allowed() -> None:
    if os.environ.get("ACCEL_DETR_NO_BUILD", "0") not in ("", "0"):
        raise KernelError("it is not in the cache and ACCEL_DETR_NO_BUILD is set; run `accel-detr doctor` without it")
