"""Registers csrc/linear_assignment.cu as the CUDA kernel of the assignment operator."""

import ctypes
from functools import cache, partial

import torch
from torch import Tensor

from accel_detr.common import torch_ops
from accel_detr.cuda import driver, kernels
from accel_detr.cuda.nvrtc import Variant
from accel_detr.reference import assignment as reference

_MAX_THREADS, _SHARED_SIDE, _DOUBLES_PER_SIDE = 256, 1024, 5


class Problems(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("cost", "counts", "assignment", "workspace")),
        *((name, ctypes.c_int32) for name in ("queries", "targets")),
    )


@cache
def kernel_for(dtype: torch.dtype) -> kernels.Kernel:
    variant = Variant("linear_assignment.cu", ("COST=double" if dtype == torch.float64 else "COST=float",))
    return kernels.Kernel(variant, ("solve",), partial(_is_right, torch.promote_types(dtype, torch.float32)))


def _launch(module: driver.Module, cost: Tensor, counts: Tensor) -> Tensor:
    problems, queries, targets = cost.shape
    side = max(queries, targets)
    tensors = {
        "cost": driver.aligned(cost.transpose(1, 2), torch.promote_types(cost.dtype, torch.float32)),
        "counts": driver.aligned(counts, torch.long),
        "assignment": cost.new_empty(problems, targets, dtype=torch.long),
    }
    if side > _SHARED_SIDE:
        tensors["workspace"] = cost.new_empty(problems, _DOUBLES_PER_SIDE * side, dtype=torch.float64)
    argument = Problems(**{name: t.data_ptr() for name, t in tensors.items()}, queries=queries, targets=targets)
    module.launch("solve", problems if targets else 0, min(_MAX_THREADS, -(-side // 32) * 32), argument)
    return tensors["assignment"]


def _is_right(dtype: torch.dtype, module: driver.Module, device: torch.device) -> bool:
    cost = torch.rand(3, 40, 48, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    counts = torch.tensor([0, 25, 48], device="cpu")
    actual = _launch(module, cost.to(device), counts.to(device))
    return torch.equal(actual.cpu(), reference.linear_assignment(cost, counts))


def solve(cost: Tensor, counts: Tensor) -> Tensor:
    reference.check_arguments(cost, counts)
    return _launch(kernels.module(kernel_for(cost.dtype), cost.device), cost, counts.to(cost.device))


torch_ops.register_linear_assignment("cuda", solve)
