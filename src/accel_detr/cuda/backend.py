"""Binds the GPU's fast paths to the backend interface."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import Backend, FusedConv, TensorFunction, report_missing_kernel
from accel_detr.common import library
from accel_detr.common.precision import Precision
from accel_detr.cuda import assignment, convolution, deformable, kernels
from accel_detr.cuda.graph import CudaGraph
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.reference.assignment import check_counts
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.deformable import Shapes

_USUAL_HEAD_SIZE = 32


@torch.compiler.assume_constant_result  # runs for real, and not traced, under torch.compile
def _has_kernel(device: torch.device, dtype: torch.dtype, head_size: int | None, strict: bool) -> bool:
    kernel = assignment.kernel_for(dtype) if head_size is None else deformable.kernel_for(dtype, head_size)
    if kernels.must_wait(kernel, device):
        return False
    problem = kernels.problem(kernel, device)
    if problem:
        report_missing_kernel(problem, "cuda" if strict else None)
    return problem is None


class CudaBackend(Backend):
    name = "cuda"
    priority = 30
    device_type = "cuda"
    has_kernels = True

    def unavailable_reasons(self) -> list[str]:
        if torch.version.cuda is None:
            return ["this torch was built without CUDA; install a CUDA build from pytorch.org"]
        if not torch.cuda.is_available():
            return ["torch finds no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"]
        return []

    def unsupported_options(self) -> dict[str, str]:
        return {}

    def fastest_float(self, device: torch.device) -> Precision:
        return Precision.FP16  # as fast as bf16 and eight times as exact, and older GPUs have it too

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        types = deformable.VALUE_TYPES if every else [torch.float32]
        wanted = [deformable.kernel_for(dtype, size) for dtype in types for size in (_USUAL_HEAD_SIZE, 16)[: 1 + every]]
        wanted += [assignment.kernel_for(torch.float32)] * every
        return next(filter(None, (kernels.problem(kernel, device) for kernel in wanted)), None)

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        if (
            self._may_launch(value)
            and deformable.fits(value, locations, len(shapes))
            and _has_kernel(value.device, value.dtype, operator.index(value.shape[3]), self.strict)
        ):
            return library.deformable_attention(value, shapes, locations, weights, points, discrete)
        return super().deformable_attention(value, shapes, locations, weights, points, discrete)

    def linear_assignment(self, cost: Tensor, counts: Tensor) -> Tensor:
        if not (self._may_launch(cost) and _has_kernel(cost.device, cost.dtype, None, self.strict)):
            return super().linear_assignment(cost, counts)
        if counts.device != cost.device and not torch.compiler.is_compiling():
            check_counts(counts.tolist(), cost.shape[2])
        return torch.ops.accel_detr.linear_assignment(cost.detach(), self.upload(counts, cost.device))

    def _may_launch(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_type and gate.allows(FastPath.OPERATOR)

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        return convolution.fuse(conv) if conv.weight.device.type == self.device_type else conv

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        # Pageable memory is staged before the call returns. Pinned memory is not, and the caller may write to it next.
        staged = (
            device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling() and not tensor.is_pinned()
        )
        return tensor.to(device, non_blocking=staged)

    def capture(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: Any) -> TensorFunction:
        return CudaGraph(function, inputs, sibling)

    def graph_settings(self) -> Hashable | None:
        if torch.cuda.is_current_stream_capturing():  # the user's own graph
            return None
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        # Since 2.9, reading allow_tf32 raises if the newer setting was used.
        tf32 = (cudnn.conv.fp32_precision, matmul.fp32_precision) if hasattr(cudnn, "conv") else None  # type: ignore[attr-defined]
        return tf32 or (cudnn.allow_tf32, matmul.allow_tf32), cudnn.deterministic
