"""Puts a model on the device that the user has named."""

from typing import Any

import torch

from accel_detr import registry
from accel_detr.errors import InputError, one_line

Device = str | int | torch.device | None


def move_to(device: Device, model: Any, backend: str = "auto") -> str:
    """Returns the backend with which `optimize` leaves it there."""
    if device is None:
        return backend
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise InputError(f"device must be a name such as 'cpu', 'cuda:1' or 'hpu', not {device!r}.") from None
    if backend == "auto" and place.type in ("cpu", "cuda", "hpu"):
        # By name, a backend that cannot run says why.
        backend = backend if registry.select("auto", torch.device("cpu")).backend.name == place.type else place.type
    if registry.select(backend, place).backend.device_type not in (None, place.type):
        raise InputError(f"The backend {backend!r} does not run on {place}. Give a device or a backend, not both.")
    try:
        model.to(place)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {place} ({one_line(error)}). Run `accel-detr doctor`.") from None
    return backend
