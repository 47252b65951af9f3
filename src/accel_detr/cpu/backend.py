"""Binds the CPU's fast paths to the backend interface."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.backend import Backend, FusedConv, TensorFunction
from accel_detr.common import torch_ops
from accel_detr.common.autocast import is_autocasting
from accel_detr.common.precision import Precision
from accel_detr.common.watchers import is_watched
from accel_detr.cpu import (
    bindings,
    buffers,
    build,
    convolution,
    convolution_backward,
    deformable,
    functional,
    kernel_choice,
    kernel_table,
    native,
    onednn,
    onednn_matmul,
    recording,
)
from accel_detr.cpu.linear import NativeLinear
from accel_detr.cpu.packed_weights import FLOATS
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.errors import Notice
from accel_detr.reference.convolution import ACTIVATIONS, Activation, FoldedConv
from accel_detr.reference.deformable import Shapes
from accel_detr.reference.functions import Function
from accel_detr.reference.hardware import cpu_flags
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.norm import SummedNorm
from accel_detr.reference.placement import Placement
from accel_detr.reference.steps import Surroundings

_CPU = torch.device("cpu")
_DENSE_KERNELS = "the dense kernels, which run on x86-64 with AVX2 unless ACCEL_DETR_DENSE_KERNELS is 0"


@torch.compiler.assume_constant_result
def _has_kernel() -> bool:
    return native.problem() is None


def _wants_dense_kernels() -> bool:
    chosen = os.environ.get("ACCEL_DETR_DENSE_KERNELS", "")
    if chosen in ("0", "1"):
        return chosen == "1"
    if chosen:
        warnings.warn(f"ACCEL_DETR_DENSE_KERNELS={chosen} is ignored. Set it to 0 or 1.", Notice, stacklevel=2)
    return {"avx2", "fma"} <= cpu_flags()  # elsewhere torch may have what we lack, such as Apple's matrix units


class CpuBackend(Backend):
    name = "cpu"
    priority = 10
    device_type = "cpu"
    has_kernels = True
    replays_on_host = True

    def __init__(self) -> None:
        self._dense_kernels = _wants_dense_kernels()
        #: Whether any convolution so far was left to oneDNN or to a subclass.
        self._has_other_convs = False

    def __reduce__(self) -> tuple[type["CpuBackend"], tuple[()]]:
        return type(self), ()  # a copy chooses its kernels again

    def limitations(self) -> list[str]:
        problem = onednn.onednn_problem(torch.float32)
        if problem is None:
            return []
        which = "grouped convolutions" if self._dense_kernels else "convolutions"
        return [f"{which} are folded but not packed: {problem}; an official x86-64 torch wheel has oneDNN"]

    def unsupported_options(self) -> dict[str, str]:
        if not self.has_dense_kernels():
            return {"graphs": f"the CPU's graphs need {_DENSE_KERNELS}"}
        problem = native.problem()
        return {"graphs": problem} if problem else {}

    def capture(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: Any) -> TensorFunction:
        from accel_detr.cpu.graphs.replay import CpuGraph  # it needs torch's private dispatch modes

        return CpuGraph(function, inputs)

    def graph_settings(self) -> Hashable | None:
        if is_watched():  # a mode or a profiler wants to see each operator
            return None
        return torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.get_default_dtype()

    def outside_graph(self) -> AbstractContextManager[Any]:
        return recording.by(None)

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        return native.problem()

    def kernels_origin(self) -> str | None:
        return build.origin_of(native.library()) if _has_kernel() else None

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        fits = value.is_cpu and value.dtype in deformable.VALUE_TYPES and value.shape[1] <= deformable.MAX_PIXELS
        if not (fits and gate.allows(FastPath.OPERATOR) and _has_kernel()):
            return super().deformable_attention(value, shapes, locations, weights, points, discrete)
        if gate.is_being_recorded() or recording.current.recorder is None:
            return torch_ops.deformable_attention(value, shapes, locations, weights, points, discrete)
        # A graph would not see the steps inside the operator.
        return deformable.forward(
            value, [side for shape in shapes for side in shape], locations, weights, points, discrete
        )

    def deformable_attention_around(
        self, value: Tensor, shapes: Shapes, placement: Placement, keeps_weights: bool
    ) -> tuple[Tensor, Tensor | None] | None:
        if not (self._takes_floats(value) and deformable.can_place(value, shapes, placement)):
            return None
        locations, weights = deformable.place_samples(shapes, placement)
        if placement.visible is not None:
            value = value.masked_fill(~placement.visible[..., None, None], 0)
        return self.deformable_attention(
            value, shapes, locations, weights, placement.points, placement.discrete
        ), weights

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        takes = not dropout and self._takes_either_type(query, key, value, mask)
        if takes:
            output = functional.attention(query, key, value, mask, scale)
            if output is not None:
                return output
        width = value.shape[-1]
        if width >= query.shape[-1]:
            return super().attention(query, key, value, mask, scale, dropout)
        # torch's fused CPU kernel needs one head size, and Conditional DETR's values are half as wide as its keys.
        value = F.pad(value, (0, query.shape[-1] - width))
        return super().attention(query, key, value, mask, scale, dropout)[..., :width]

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        return self._native_conv(conv, Surroundings()) or self._onednn_conv(conv)

    def fuse_conv_with(self, conv: FoldedConv, around: Surroundings) -> Callable[..., Tensor]:
        if type(self).fuse_conv is not CpuBackend.fuse_conv:  # a subclass has convolutions of its own
            self._has_other_convs = True
            return super().fuse_conv_with(conv, around)
        return self._native_conv(conv, around) or partial(around.around, self._onednn_conv(conv))

    def _native_conv(self, conv: FoldedConv, around: Surroundings) -> convolution.NativeConv | None:
        if self._has_rows(conv.precision):
            return kernel_choice.fuse(conv, around)
        if conv.precision is Precision.FP32 and self._runs_dense_kernels() and convolution.fits(conv):
            return convolution.NativeConv(conv, around=around)
        return None

    def _onednn_conv(self, conv: FoldedConv) -> FusedConv:
        self._has_other_convs = True
        if conv.precision is Precision.INT8 and conv.weight.dtype == torch.float32:
            return kernel_choice.on_float32(onednn.fuse(conv))
        return onednn.fuse(conv)

    def empty_map(
        self, shape: Sequence[int], precision: Precision, is_private: bool, device: torch.device
    ) -> Tensor | None:
        if not self._has_kernels_for(precision):
            return None
        batch, channels, height, width = shape
        dtype = kernel_choice.map_type(precision, is_private, channels)
        return bindings.channels_first(buffers.empty(batch, height, width, channels, dtype=dtype))

    def keeps_nan(self, precision: Precision) -> bool:
        return self._has_kernels_for(precision) and not self._has_other_convs

    def fuses_learning(self, x: Tensor) -> bool:
        types = (torch.float32, torch.bfloat16) if is_autocasting(_CPU) else (torch.float32,)
        if not (functional.is_plain(x, *types) and x.numel() >= convolution_backward.FEWEST_NUMBERS):
            return False
        if is_autocasting(_CPU):
            return torch.get_autocast_dtype("cpu") == torch.bfloat16 and self._has_rows(Precision.BF16)
        return self._runs_dense_kernels()

    def learning_conv(self, conv: FoldedConv, gain: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
        if is_autocasting(_CPU):
            return convolution_backward.convolve_bf16(conv, gain, x, residual)
        if conv.groups == 1 and convolution.fits(conv) and functional.is_plain(x, torch.float32):
            return convolution_backward.convolve(conv, gain, x, residual)
        return super().learning_conv(conv, gain, x, residual)

    def prepare_linear(self, linear: FoldedLinear) -> Callable[[Tensor], Tensor] | None:
        return kernel_choice.prepare_linear(linear) if self._has_kernels_for(linear.precision) else None

    def add_linear(self, residual: Tensor, linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return linear.added_to(residual, x) if isinstance(linear, NativeLinear) else residual + linear(x)

    def function(self, name: Function, x: Tensor) -> Tensor:
        y = functional.function(name, x) if self._takes_floats(x) else None
        return super().function(name, x) if y is None else y

    def int8_problem(self, device: torch.device) -> str | None:
        if not self.has_dense_kernels():
            return f"it needs {_DENSE_KERNELS}"
        return kernel_choice.problem(Precision.INT8)

    def kernels_for(self, precision: Precision) -> str | None:
        if not self.has_dense_kernels() or not _has_kernel():
            return "oneDNN's and torch's"
        if precision is not Precision.FP32:
            problem = kernel_choice.problem(precision)
            if problem:
                return f"oneDNN's and torch's, because {problem}"
        return f"ours, for {kernel_table.rows()[kernel_table.fastest(precision)].instructions.decode()}"

    def _has_rows(self, precision: Precision) -> bool:
        return precision is not Precision.FP32 and self.has_dense_kernels() and kernel_choice.problem(precision) is None

    def _has_kernels_for(self, precision: Precision) -> bool:
        return self._runs_dense_kernels() if precision is Precision.FP32 else self._has_rows(precision)

    def _runs_dense_kernels(self) -> bool:
        return self.has_dense_kernels() and _has_kernel()

    def has_dense_kernels(self) -> bool:
        return self._dense_kernels

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None = None) -> Tensor:
        y = functional.linear(x, weight, bias, activation) if self._takes(x, weight, bias) else None
        if y is None and self._learns(x, weight, bias):
            y = onednn_matmul.linear(x, weight, bias)
            if y is not None:
                return y if activation is None else ACTIVATIONS[activation](y)
        return super().linear(x, weight, bias, activation) if y is None else y

    def _learns(self, *tensors: Tensor | None) -> bool:
        return gate.allows_own_backward() and self.has_dense_kernels() and functional.are_plain(torch.float32, *tensors)

    def fused_norm(self, norm: SummedNorm, dtype: torch.dtype) -> Tensor | None:
        takes = self._takes_floats(norm.x, norm.residual, norm.gates, norm.gain, norm.shift) and dtype in FLOATS
        if not (takes and norm.gain.dtype == norm.shift.dtype == torch.float32):
            return None
        return functional.layer_norm(norm, dtype)

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        y = self.fused_norm(SummedNorm(x, residual, gain, shift, eps), dtype)
        return super().add_layer_norm(x, residual, gain, shift, eps) if y is None else y

    def max_pool(self, x: Tensor, side: int, stride: int, padding: int) -> Tensor:
        y = functional.max_pool(x, side, stride, padding) if self._takes_floats(x) else None
        return super().max_pool(x, side, stride, padding) if y is None else y

    def max_pool_padded(
        self, x: Tensor, window: Sequence[int], extra_padding: tuple[int, int], out: Tensor | None
    ) -> Tensor:
        side, stride, padding = window
        y = functional.max_pool(x, side, stride, padding, extra_padding, out) if self._takes_floats(x) else None
        return super().max_pool_padded(x, window, extra_padding, out) if y is None else y

    def _takes_floats(self, *tensors: Tensor | None) -> bool:
        """Tell whether the kernels that read both fp32 and bf16 can serve this call."""
        if not gate.allows_on(tensors, FastPath.KERNEL):
            return False
        return all(t is None or functional.is_plain(t, *FLOATS) for t in tensors) and self._runs_dense_kernels()

    def _takes(self, *tensors: Tensor | None) -> bool:
        """Tell whether the dense kernels can serve this call: an eager one, on plain fp32 tensors without gradients."""
        if not gate.allows_on(tensors, FastPath.KERNEL, float32_on=_CPU):
            return False
        plain = functional.are_plain(torch.float32, *tensors)
        return plain and self._runs_dense_kernels()

    def _takes_either_type(self, first: Tensor, *others: Tensor | None) -> bool:
        if first.dtype != torch.bfloat16:
            return self._takes(first, *others)
        if not gate.allows_on((first, *others), FastPath.KERNEL) or Precision.BF16.in_effect(_CPU) is Precision.FP16:
            return False
        plain = functional.are_plain(torch.bfloat16, first, *others)
        return plain and self._has_rows(Precision.BF16)
