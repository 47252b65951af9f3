"""One call of a kernel. It can be run now, and kept as a step of a graph."""

import ctypes
from typing import Any, NamedTuple

import torch

from accel_detr.cpu import buffers, native, recording
from accel_detr.cpu.structs import Problem


class Launch(NamedTuple):
    name: str
    function: Any
    problem: Problem
    workspace_bytes: int = 0

    @classmethod
    def of(cls, name: str, problem: Problem, workspace_bytes: int = 0) -> "Launch":
        """Return a launch of the library's function of this name."""
        return cls(name, getattr(native.library(), name), problem, workspace_bytes)

    @classmethod
    def with_workspace(cls, kernels: Any, name: str, problem: Problem) -> "Launch":
        """Return a launch of a function of the library or of a table's row, whose twin measures its workspace."""
        measure = getattr(kernels, f"{name}_workspace")
        measure.restype = ctypes.c_int64
        return cls(
            name, getattr(kernels, name), problem, measure(ctypes.byref(problem), ctypes.byref(native.threads()))
        )

    def run(self) -> None:
        workspace = buffers.empty(self.workspace_bytes, dtype=torch.uint8) if self.workspace_bytes else None
        address = ctypes.c_void_p(None if workspace is None else workspace.data_ptr())
        self.function(ctypes.byref(self.problem), address, ctypes.byref(native.threads()))
        if recording.current.recorder is not None:
            recording.current.recorder.add_launch(self)
