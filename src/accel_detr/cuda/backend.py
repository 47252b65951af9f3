"""Binds the GPU's fast paths to the backend interface."""

import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import Backend, FusedConv, TensorFunction
from accel_detr.common import torch_ops
from accel_detr.common.autocast import is_autocasting
from accel_detr.common.precision import Precision
from accel_detr.cuda import (
    assignment,
    compatibility,
    deformable,
    images,
    kernels,
    launching,
    layers,
    products,
    routes,
    selection,
    settings,
    transfers,
    windows,
)
from accel_detr.cuda import linear as linear_layers
from accel_detr.cuda.convolution import CudaConv
from accel_detr.cuda.graph import CudaGraph
from accel_detr.cuda.linear import CudaLinear
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.errors import BackendUnavailableError
from accel_detr.reference.assignment import check_counts
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.deformable import Shapes
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.norm import SummedNorm
from accel_detr.reference.placement import Placement
from accel_detr.reference.steps import Surroundings

_USUAL_HEAD_SIZE, _USUAL_WIDTHS = 32, (256, 384)


@torch.compiler.assume_constant_result  # runs for real, and not traced, under torch.compile
def _has_kernel(device: torch.device, dtype: torch.dtype, head_size: int | None, strict: bool) -> bool:
    kernel = assignment.kernel_for(dtype) if head_size is None else deformable.kernel_for(dtype, head_size)
    return kernels.is_usable(kernel, device, strict)


class CudaBackend(Backend):
    name = "cuda"
    priority = 30
    device_type = "cuda"
    has_kernels = True
    runs_ahead = True
    captures_steps = True

    def unavailable_reasons(self) -> list[str]:
        problem = compatibility.problem()
        return [problem] if problem else []

    def unsupported_options(self) -> dict[str, str]:
        return {}

    def limitations(self) -> list[str]:
        return kernels.problems()

    def device_for(self, current: torch.device) -> torch.device:
        if current.type == self.device_type:
            return current
        index = _chosen_gpu()
        problem = compatibility.gpu_problem(index)
        if problem:
            raise BackendUnavailableError(f"{problem}, or choose another GPU with CUDA_VISIBLE_DEVICES.")
        return torch.device("cuda", index)

    def kernels_for(self, precision: Precision) -> str | None:
        rounds = precision is Precision.FP32 and settings.convolutions_allow_tf32()
        rounding = "convolutions round to TF32, as torch's settings allow" if rounds else None
        return "; ".join(filter(None, ["cuDNN's, cuBLAS's and ours", routes.summary(), rounding]))

    def fastest_float(self, device: torch.device) -> Precision:
        return Precision.FP16  # as fast as bf16 and eight times as exact, and older GPUs have it too

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        types = deformable.VALUE_TYPES if every else [torch.float32]
        sizes = [_USUAL_HEAD_SIZE, 16] if every else [_USUAL_HEAD_SIZE]
        wanted = [deformable.kernel_for(dtype, size) for dtype in types for size in sizes]
        if every:
            wanted += [assignment.kernel_for(torch.float32), selection.KERNEL, *map(layers.kernel_for, _USUAL_WIDTHS)]
            wanted += [images.program_for(torch.float32, dtype).kernel for dtype in (torch.float16, torch.float32)]
            wanted += [program.kernel for program in (*windows.usual_programs(), *products.usual_programs(device))]
        return next(filter(None, (kernels.problem(kernel, device) for kernel in wanted)), None)

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        if (
            self._may_launch(value)
            and deformable.fits(value, locations, len(shapes))
            and _has_kernel(value.device, value.dtype, operator.index(value.shape[3]), self.strict)
        ):
            return torch_ops.deformable_attention(value, shapes, locations, weights, points, discrete)
        return super().deformable_attention(value, shapes, locations, weights, points, discrete)

    def deformable_attention_around(
        self, value: Tensor, shapes: Shapes, placement: Placement, keeps_weights: bool
    ) -> tuple[Tensor, Tensor | None] | None:
        if not (
            value.device.type == self.device_type
            and deformable.fits_around(value, shapes, placement)
            and kernels.is_usable(deformable.kernel_for(value.dtype, value.shape[3]), value.device, self.strict)
        ):
            return None
        output, weights = deformable.around(
            value, [side for shape in shapes for side in shape], keeps_weights, *placement
        )
        return output, weights if keeps_weights else None

    def fused_norm(self, norm: SummedNorm, dtype: torch.dtype) -> Tensor | None:
        device = norm.x.device
        if not (device.type == self.device_type and layers.fits_norm(norm, dtype)):
            return None
        return layers.layer_norm(norm, dtype) if kernels.is_usable(layers.kernel_for(len(norm.gain)), device) else None

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        y = None
        if is_autocasting(x.device):  # which would copy `x` to fp32 first
            y = self.fused_norm(SummedNorm(x, residual, gain, shift, eps), torch.float32)
        return super().add_layer_norm(x, residual, gain, shift, eps) if y is None else y

    def top_indices(self, scores: Tensor, count: int) -> Tensor:
        takes = scores.device.type == self.device_type and gate.allows(FastPath.KERNEL)
        if takes and selection.fits(scores, count) and kernels.is_usable(selection.KERNEL, scores.device):
            return selection.topk(scores, count)[1]
        return super().top_indices(scores, count)

    def prepare_linear(self, linear: FoldedLinear) -> Callable[[Tensor], Tensor] | None:
        return linear_layers.prepare(linear) if linear.weight.device.type == self.device_type else None

    def linear_assignment(self, cost: Tensor, counts: Tensor) -> Tensor:
        if not (self._may_launch(cost) and _has_kernel(cost.device, cost.dtype, None, self.strict)):
            return super().linear_assignment(cost, counts)
        if counts.device != cost.device and not torch.compiler.is_compiling():
            check_counts(counts.tolist(), cost.shape[2])
        return torch.ops.accel_detr.linear_assignment(cost.detach(), self.upload(counts, cost.device))

    def _may_launch(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_type and gate.allows(FastPath.OPERATOR)

    def add_scaled_linear(
        self, residual: Tensor, linear: Callable[[Tensor], Tensor], x: Tensor, gain: Tensor
    ) -> Tensor:
        if isinstance(linear, CudaLinear):
            return linear.added_to(residual, x, gain)
        return super().add_scaled_linear(residual, linear, x, gain)

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        return self._convolution(conv, Surroundings()) or conv

    def fuse_conv_with(self, conv: FoldedConv, around: Surroundings) -> Callable[..., Tensor]:
        is_replaced = type(self).fuse_conv is not CudaBackend.fuse_conv  # by a subclass's own convolutions
        fused = None if is_replaced else self._convolution(conv, around)
        return fused or super().fuse_conv_with(conv, around)

    def _convolution(self, conv: FoldedConv, around: Surroundings) -> CudaConv | None:
        if conv.weight.device.type != self.device_type:
            return None
        fused = CudaConv(conv, around)
        if not self.is_capturing():
            self.publish(conv.weight.device)
        return fused

    def fuses_surroundings(self) -> bool:
        return True

    def empty_map(
        self, shape: Sequence[int], precision: Precision, is_private: bool, device: torch.device
    ) -> Tensor | None:
        return launching.new_map(shape, precision.dtype, device, aligns_pixels=True)

    def keeps_nan(self, precision: Precision) -> bool:
        return type(self).fuse_conv is CudaBackend.fuse_conv

    def average_pool(self, x: Tensor, side: int) -> Tensor:
        y = windows.average_pool(x, side) if x.device.type == self.device_type else None
        return super().average_pool(x, side) if y is None else y

    def max_pool_padded(
        self, x: Tensor, window: Sequence[int], extra_padding: tuple[int, int], out: Tensor | None
    ) -> Tensor:
        y = windows.max_pool(x, window, extra_padding, out) if x.device.type == self.device_type else None
        return super().max_pool_padded(x, window, extra_padding, out) if y is None else y

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        # Pageable memory is staged before the call returns. Pinned memory is not, and the caller may write to it next.
        staged = (
            device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling() and not tensor.is_pinned()
        )
        return tensor.to(device, non_blocking=staged)

    def upload_stacked(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        is_ours = device.type == self.device_type
        return (transfers.upload_stacked if is_ours else super().upload_stacked)(tensors, device)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return (transfers.download if tensor.device.type == self.device_type else super().download)(tensor)

    def publish(self, device: torch.device) -> None:
        if device.type == self.device_type:  # not the whole device, which would spoil another thread's capture
            torch.cuda.current_stream(device).synchronize()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def capture(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: Any) -> TensorFunction:
        return CudaGraph(function, inputs, sibling)

    def graph_settings(self) -> Hashable | None:
        if self.is_capturing():  # the user's own graph
            return None
        cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
        attention = (
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            cuda.math_sdp_enabled(),
        )
        return (
            settings.convolutions_allow_tf32(),
            settings.products_allow_tf32(),
            attention,
            cudnn.enabled,
            cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
        )


def _chosen_gpu() -> int:
    """Return the GPU that the program has chosen, or else that of this process's rank."""
    rank, count = os.environ.get("LOCAL_RANK", "").strip(), torch.cuda.device_count()
    if torch.cuda.current_device() or not rank or count == 1:  # a launcher may show each process only its own
        return torch.cuda.current_device()
    if not rank.isdecimal() or int(rank) >= count:
        raise BackendUnavailableError(
            f"LOCAL_RANK is {rank}, but this process sees {count} GPUs. Start fewer processes, or move the model "
            "to a GPU before optimize."
        )
    return int(rank)
