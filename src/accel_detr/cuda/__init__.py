"""The CUDA backend."""

from accel_detr.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
