"""The tuned CPU backend."""

from accel_detr.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
