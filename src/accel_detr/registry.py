"""Finds backends by name, and chooses one with reasons."""

import os
import warnings
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import torch

from accel_detr.backend import Backend
from accel_detr.errors import BackendUnavailableError, Notice, one_line

ENTRY_POINT_GROUP = "accel_detr.backends"
ENVIRONMENT_VARIABLE = "ACCEL_DETR_BACKEND"
_BUILT_IN = {"cpu": "accel_detr.cpu:CpuBackend", "reference": "accel_detr.backend:Backend"}

_reported: set[str] = set()


@dataclass(frozen=True)
class Candidate:
    name: str
    backend: Backend | None  # None if it failed to load
    unavailable_reasons: list[str]


@dataclass(frozen=True)
class Selection:
    backend: Backend
    reason: str
    by_name: bool = False

    def require_kernels(self) -> str | None:
        """Builds the backend's kernels. If that fails, a backend asked for by name raises; `auto` warns once."""
        problem = self.backend.build_kernels()
        if problem and self.by_name:
            raise BackendUnavailableError(f"Cannot use backend {self.backend.name!r}, because {problem}.")
        if problem and problem not in _reported:
            _reported.add(problem)
            warnings.warn(f"accel_detr: running slower, because {problem}.", Notice, stacklevel=3)
        return problem


def _entry_points() -> dict[str, EntryPoint]:
    outside = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    return outside | {name: EntryPoint(name, target, ENTRY_POINT_GROUP) for name, target in _BUILT_IN.items()}


def _load(point: EntryPoint) -> Candidate:
    try:
        backend = point.load()()
        if not isinstance(backend, Backend) or backend.name != point.name:
            raise TypeError(f"it must be a subclass of accel_detr.Backend with name = {point.name!r}")
        return Candidate(point.name, backend, backend.unavailable_reasons())
    except Exception as error:  # one broken package must not take the other backends down
        reason = f"{point.value} failed to load ({one_line(error)}); repair or uninstall the package that provides it"
        return Candidate(point.name, None, [reason])


def candidates() -> list[Candidate]:
    """Every known backend, best first."""
    loaded = map(_load, _entry_points().values())
    return sorted(loaded, key=lambda c: (-c.backend.priority if c.backend else 1, c.name))


def select(name: str, device: torch.device) -> Selection:
    """The backend called `name`, or for "auto" the best one for a model that is now on `device`."""
    if name != "auto":
        return Selection(_by_name(name, f"backend {name!r}"), "asked for by name", by_name=True)
    override = os.environ.get(ENVIRONMENT_VARIABLE, "").strip()
    if override not in ("", "auto"):
        backend = _by_name(override, f"{ENVIRONMENT_VARIABLE}={override}")
        return Selection(backend, f"set by {ENVIRONMENT_VARIABLE}", by_name=True)
    return _best(device, may_move=device.type == "cpu")


def for_tensors(device: torch.device) -> Selection:
    """The backend for an operator's inputs, which stay where they are."""
    selection = select("auto", device)
    return selection if selection.backend.device_type in (None, device.type) else _best(device, may_move=False)


def _best(device: torch.device, may_move: bool) -> Selection:
    passed_over = []
    for candidate in candidates():
        backend, reasons = candidate.backend, candidate.unavailable_reasons
        if backend is None or reasons:
            passed_over.append(f"not {candidate.name}: {'; '.join(reasons)}")
        elif not may_move and backend.device_type not in (None, device.type):
            passed_over.append(f"not {candidate.name}: the model is on {device}")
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
    return candidate.backend
