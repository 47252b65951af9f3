"""Finds backends by name, and chooses one with reasons."""

import os
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

import torch

from accel_detr.backend import Backend, report_missing_kernel
from accel_detr.errors import BackendUnavailableError, one_line

ENTRY_POINT_GROUP = "accel_detr.backends"
ENVIRONMENT_VARIABLE = "ACCEL_DETR_BACKEND"
_BUILT_IN = {
    "cuda": "accel_detr.cuda:CudaBackend",
    "hpu": "accel_detr.hpu.backend:HpuBackend",
    "cpu": "accel_detr.cpu:CpuBackend",
    "reference": "accel_detr.backend:Backend",
}


@dataclass(frozen=True)
class Candidate:
    name: str
    backend: Backend | None  # None if it failed to load
    origin: str
    load_error: Exception | None = None

    @cached_property  # asking may start a device's driver, so only those who could use the backend ask
    def unavailable_reasons(self) -> list[str]:
        error = self.load_error
        if self.backend is not None:
            try:
                return self.backend.unavailable_reasons()
            except Exception as raised:
                error = raised
        assert error is not None
        return [f"{self.origin} failed to load ({one_line(error)}); repair or uninstall the package that provides it"]


@dataclass(frozen=True)
class Selection:
    backend: Backend
    reason: str

    def require_kernels(self, device: torch.device, optional: bool = False) -> str | None:
        """Build the backend's kernels.

        Return why that failed, or None. A failure warns once, or raises if the backend was asked for by name and the
        kernels are not `optional`.
        """
        problem = self.backend.build_kernels(device)
        if problem:
            report_missing_kernel(problem, self.backend.name if self.backend.strict and not optional else None)
        return problem


def _entry_points() -> dict[str, EntryPoint]:
    outside = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    return outside | {name: EntryPoint(name, target, ENTRY_POINT_GROUP) for name, target in _BUILT_IN.items()}


def _load(point: EntryPoint) -> Candidate:
    try:
        backend = point.load()()
        if not isinstance(backend, Backend) or backend.name != point.name:
            raise TypeError(f"it must be a subclass of accel_detr.Backend with name = {point.name!r}")
        return Candidate(point.name, backend, point.value)
    except Exception as error:  # one broken package must not take the other backends down
        return Candidate(point.name, None, point.value, error)


def candidates() -> list[Candidate]:
    """Return every known backend, best first."""
    loaded = map(_load, _entry_points().values())
    return sorted(loaded, key=lambda c: (-c.backend.priority if c.backend else 1, c.name))


def select(name: str, device: torch.device) -> Selection:
    """Return the backend called `name`, or for "auto" the best one for a model that is now on `device`."""
    if name != "auto":
        return Selection(_by_name(name, f"backend {name!r}"), "asked for by name")
    return _from_environment() or _best(device, may_move=device.type == "cpu")


def for_tensors(device: torch.device) -> Selection:
    """Return the backend for an operator's inputs, which stay where they are."""
    chosen = _from_environment()
    return chosen if chosen and chosen.backend.device_type in (None, device.type) else _best(device, may_move=False)


def _from_environment() -> Selection | None:
    name = os.environ.get(ENVIRONMENT_VARIABLE, "").strip()
    if name in ("", "auto"):
        return None
    return Selection(_by_name(name, f"{ENVIRONMENT_VARIABLE}={name}"), f"set by {ENVIRONMENT_VARIABLE}")


def _best(device: torch.device, may_move: bool) -> Selection:
    passed_over = []
    for candidate in candidates():
        backend = candidate.backend
        if backend is not None and not may_move and backend.device_type not in (None, device.type):
            passed_over.append(f"not {candidate.name}: the model is on {device}")
        elif backend is None or candidate.unavailable_reasons:
            passed_over.append(f"not {candidate.name}: {'; '.join(candidate.unavailable_reasons)}")
        else:
            return Selection(backend, "; ".join(["the best that can run here", *passed_over]))
    raise BackendUnavailableError(f"No backend can run: {'; '.join(passed_over)}")


def _by_name(name: str, origin: str) -> Backend:
    known = _entry_points()
    if name not in known:
        raise BackendUnavailableError(f"Unknown {origin}. Choose one of: auto, {', '.join(sorted(known))}.")
    candidate = _load(known[name])
    if candidate.backend is None or candidate.unavailable_reasons:
        raise BackendUnavailableError(f"Cannot use {origin}: {'; '.join(candidate.unavailable_reasons)}.")
    candidate.backend.strict = True
    return candidate.backend
