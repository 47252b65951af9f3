"""Puts a model on the device that the user has named."""

from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import optimize_with
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import InputError, one_line

Device = str | int | torch.device | None


def move_optimized(device: Device, model: Any, runtime: Runtime) -> None:
    """Move a model that is optimized already. It keeps its options, and its backend if that runs there."""
    selection = registry.Selection(runtime.backend, runtime.backend_reason)
    if runtime.backend.device_type in (None, _parsed(device).type):
        move_to(device, model, runtime.backend.name)
    else:
        backend = move_to(device, model)
        selection = registry.select(backend, next(model.parameters()).device)
    optimize_with(model, selection, runtime.options())


def _parsed(device: Any) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise InputError(f"device must be a name such as 'cpu', 'cuda:1' or 'hpu', not {device!r}.") from None


def move_to(device: Device, model: Any, backend: str = "auto") -> str:
    """Move the model, and return the backend with which `optimize` leaves it there."""
    if device is None:
        return backend
    place = _parsed(device)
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
