"""The interface between models and devices. Its defaults are the `reference` backend."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.precision import Precision
from accel_detr.errors import BackendUnavailableError, Notice
from accel_detr.reference import assignment, deformable
from accel_detr.reference.convolution import Activation, FoldedConv
from accel_detr.reference.deformable import Shapes
from accel_detr.reference.functions import FUNCTIONS, Function
from accel_detr.reference.hardware import computes_natively
from accel_detr.reference.linear import FoldedLinear, scaled_sum
from accel_detr.reference.norm import SummedNorm, gated_sum
from accel_detr.reference.placement import Placement
from accel_detr.reference.steps import Surroundings, padded

Forward = Callable[..., Any]
TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_reported: set[str] = set()


def report_missing_kernel(problem: str, asked_for: str | None) -> None:
    """Raise for a missing kernel if the backend was asked for by name. Under `auto`, warn once."""
    if asked_for:
        raise BackendUnavailableError(f"Cannot use backend {asked_for!r}, because {problem}.")
    if problem not in _reported:
        _reported.add(problem)
        warnings.warn(f"accel_detr: running slower, because {problem}.", Notice, stacklevel=4)


class FusedConv(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        """Return `activation(conv(x) + residual)`. With `overwrite_residual`, it may reuse the residual's memory."""


class TrainerKit(NamedTuple):
    """A subclass of `transformers.Trainer` and its class of arguments, with the options that each needs."""

    trainer: Any
    arguments: Any
    argument_options: dict[str, Any]
    trainer_options: dict[str, Any]


class Backend:
    """Plain PyTorch on any device. A backend subclasses this and overrides what its device does better.

    Instances are made without arguments, and are copied with the model. A pickled model holds only the name.
    """

    name: ClassVar[str] = "reference"
    #: `auto` takes the usable backend with the highest priority.
    priority: ClassVar[int] = 0
    #: The torch device type that models are moved to; None leaves them where they are.
    device_type: ClassVar[str | None] = None
    #: Whether the operators run as `torch.ops.accel_detr` kernels, and not as plain PyTorch.
    has_kernels: ClassVar[bool] = False
    #: Whether the device's autocast also lowers plain arithmetic, so that coordinates must be kept out of it.
    autocasts_arithmetic: ClassVar[bool] = False
    #: Whether `graphs=True` should compile where graphs are not to be had.
    compiles_in_place_of_graphs: ClassVar[bool] = False
    #: Whether each new shape costs a compilation, so that `Detector` should rather pad a small batch.
    compiles_each_shape: ClassVar[bool] = False
    #: Whether the device works while Python goes on, so that a replay or a batch should start as early as it can.
    runs_ahead: ClassVar[bool] = False
    #: Whether `capture` can hold a backward pass, and draws new random numbers at each replay.
    captures_steps: ClassVar[bool] = False
    #: Whether a graph is a list of calls on the host. Such a one is cheap to record, returns tensors of the caller's
    #: own, and may be replayed by several threads at once.
    replays_on_host: ClassVar[bool] = False
    #: Whether torch's fused optimizers run on the device.
    fuses_optimizers: ClassVar[bool] = True
    #: Set by the registry if the backend was asked for by name. A missing kernel is then an error.
    strict = False

    def unavailable_reasons(self) -> list[str]:
        """Return why this backend cannot run here, each reason with its fix. The list is empty if it can."""
        return []

    def limitations(self) -> list[str]:
        """Return the fast paths that are missing here, each with its fix.

        The backend runs without them. This builds nothing.
        """
        return []

    def unsupported_options(self) -> dict[str, str]:
        """Return each option ("graphs" or "compile") that the backend lacks, with the reason."""
        return {"graphs": f"the {self.name} backend has no graphs"}

    def build_kernels(self, device: torch.device, every: bool = False) -> str | None:
        """Build a deformable attention kernel, or `every` usual kernel, unless cached.

        Return why that failed, or None.
        """
        return None

    def kernels_origin(self) -> str | None:
        """Return where the kernels that `build_kernels` loaded came from."""
        return None

    def device_for(self, current: torch.device) -> torch.device:
        """Return the device on which a model that is now on `current` should run."""
        if self.device_type in (None, current.type):
            return current
        if self.device_type == "cpu":
            return torch.device("cpu")
        return torch.device(f"{self.device_type}:{os.environ.get('LOCAL_RANK', '0')}")

    def supports(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Tell whether the device has hardware for a half-precision type."""
        return computes_natively(device, dtype)

    def int8_problem(self, device: torch.device) -> str | None:
        """Return why `fuse_conv` and `prepare_linear` cannot work in int8, or None if they can."""
        return f"the {self.name} backend has no int8 kernels"

    def fastest_float(self, device: torch.device) -> Precision:
        """Return the precision that `precision="auto"` stands for."""
        halves = [Precision.BF16] if device.type == "cpu" else [Precision.BF16, Precision.FP16]
        return next((half for half in halves if self.supports(half.dtype, device)), Precision.FP32)

    def kernels_for(self, precision: Precision) -> str | None:
        """Describe whose kernels convolutions and linear layers run on, where that depends on the machine."""
        return None

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        """Return scaled dot-product attention.

        [B,H,Q,D], [B,H,K,D], [B,H,K,E] and an additive mask that broadcasts to [B,H,Q,K] -> [B,H,Q,E].
        """
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale)

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        """Return multi-scale deformable attention.

        [B,S,H,D], [B,Q,H,P,2], [B,Q,H,P] -> [B,Q,H*D]. `points` divides P among the levels.
        """
        return deformable.deformable_attention(value, shapes, locations, weights, points, discrete)

    def deformable_attention_around(
        self, value: Tensor, shapes: Shapes, placement: Placement, keeps_weights: bool
    ) -> tuple[Tensor, Tensor | None] | None:
        """Compute `reference.placement.attend` in one kernel, for inference.

        Return None to leave it to the separate steps.
        """
        return None

    def linear_assignment(self, cost: Tensor, counts: Tensor) -> Tensor:
        """Assign queries to targets at the least total cost.

        [N,Q,T] padded costs, [N] real target counts -> [N,T] query of each target, -1 where there is none.
        """
        return assignment.linear_assignment(cost, counts)

    def fuse_conv(self, conv: FoldedConv) -> FusedConv:
        """Prepare a convolution for inference at any input size, in `conv.precision`."""
        return conv

    def fuse_conv_with(self, conv: FoldedConv, around: Surroundings) -> Callable[..., Tensor]:
        """Prepare a convolution and the steps around it. The result is called as `around.around` is."""
        return partial(around.around, self.fuse_conv(conv))

    def fuses_surroundings(self) -> bool:
        """Tell whether convolutions and pooling gain from being given extra padding, and slices of an `empty_map`."""
        return self.has_dense_kernels()

    def empty_map(
        self, shape: Sequence[int], precision: Precision, is_private: bool, device: torch.device
    ) -> Tensor | None:
        """Return a map [B,C,H,W] for a concatenation, whose slices convolutions take as `out`, or None if they do not.

        `is_private` is as in `FoldedConv`.
        """
        return None

    def keeps_nan(self, precision: Precision) -> bool:
        """Tell whether a NaN is sure to come through the convolutions that were fused so far in this precision."""
        return False

    def fuses_learning(self, x: Tensor) -> bool:
        """Tell whether, with gradients on, the convolutions after this feature map should go to `learning_conv`."""
        return False

    def learning_conv(self, conv: FoldedConv, gain: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
        """Return `conv(x, residual)`, with each filter times its `gain`. All but `gain` may need a gradient."""
        return conv.scaled(gain)(x, residual)

    def prepare_linear(self, linear: FoldedLinear) -> Callable[[Tensor], Tensor] | None:
        """Pack a linear layer for inference in `linear.precision`. None runs it as it is."""
        return None

    def add_linear(self, residual: Tensor, linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return `residual + linear(x)`, for inference. `linear` may be a result of `prepare_linear`."""
        return residual + linear(x)

    def add_scaled_linear(
        self, residual: Tensor, linear: Callable[[Tensor], Tensor], x: Tensor, gain: Tensor
    ) -> Tensor:
        """Return `residual + gain * linear(x)`, likewise."""
        return scaled_sum(residual, linear(x), gain)

    def function(self, name: Function, x: Tensor) -> Tensor:
        """Return one of `reference.functions` of `x`."""
        return FUNCTIONS[name](x)

    def fused_norm(self, norm: SummedNorm, dtype: torch.dtype) -> Tensor | None:
        """Compute `norm().to(dtype)` in one kernel, for inference. Return None to leave it to the separate steps."""
        if not self.has_dense_kernels():
            return None
        x, residual = norm.x, norm.residual
        if norm.gates is not None or norm.limit != math.inf:
            x, residual = gated_sum(x, residual, norm.gates, norm.limit), None
        return self.add_layer_norm(x, residual, norm.gain, norm.shift, norm.eps).to(dtype)

    def top_indices(self, scores: Tensor, count: int) -> Tensor:
        """Return the indices of the largest of each row of scores [B,N], in order."""
        return torch.topk(scores, count, dim=1)[1]

    def has_dense_kernels(self) -> bool:
        """Tell whether all inference should use `linear`, `add_layer_norm` and `max_pool`.

        Every model then needs `build_kernels`.
        """
        return False

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None = None) -> Tensor:
        return FoldedLinear(weight, bias, activation)(x)

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x if residual is None else x + residual, gain.shape, gain, shift, eps)

    def max_pool(self, x: Tensor, side: int, stride: int, padding: int) -> Tensor:
        return F.max_pool2d(x, side, stride, padding)

    def average_pool(self, x: Tensor, side: int) -> Tensor:
        """Return the means of squares that tile the map."""
        return F.avg_pool2d(x, side)

    def max_pool_padded(
        self, x: Tensor, window: Sequence[int], extra_padding: tuple[int, int], out: Tensor | None
    ) -> Tensor:
        """Return `max_pool` of `x` with zeros below it and on its right. `out` is a place that it need not use."""
        return self.max_pool(padded(x, extra_padding), *window)

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Move one of the caller's inputs to the model's device."""
        return tensor.to(device)

    def upload_stacked(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return `torch.stack(tensors)` on the device, without waiting for the device's earlier work."""
        return self.upload(torch.stack(list(tensors)), device)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start copying a tensor to the host, and return a function that gives the copy.

        That function waits for the copy, and not for any later work.
        """
        copy = tensor.cpu()
        return lambda: copy

    def publish(self, device: torch.device) -> None:
        """Make the tensors that this thread has just made safe for any other stream to read."""

    def is_capturing(self) -> bool:
        """Tell whether this thread's work is being recorded as a graph, and not run."""
        return False

    def outside_graph(self) -> AbstractContextManager[Any]:
        """Return a context whose work a graph that is being recorded takes for constants."""
        return nullcontext()

    def is_in_callers_graph(self) -> bool:
        """Tell whether the caller is recording a graph that must read the weights themselves, and not our copies."""
        return False

    def turn(self) -> AbstractContextManager[Any]:
        """Return the context to hold around each model call, for a device on which threads must take turns.

        It may be nested.
        """
        return nullcontext()

    def release_forward(self, module: torch.nn.Module) -> bool:
        """Remove a graph wrapper that the device's own library has put around the forward. Return whether it did."""
        return False

    def capture(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: Any) -> TensorFunction:
        """Run `function(inputs)` once, then record it. Returns a replay of it for other tensors of the same shapes.

        The replay may keep and overwrite `inputs`. Its results need only last until the next replay of this graph or
        of `sibling`, an earlier graph of the same model (or None), with which it may share memory.
        """
        raise NotImplementedError(self.unsupported_options()["graphs"])

    def graph_settings(self) -> Hashable | None:
        """Return the process's settings that a graph would freeze, or None if no graph can be used right now."""
        return ()

    def compile(self, forward: Forward) -> Forward:
        return torch.compile(forward)

    def mark_step(self, training: bool = False) -> None:
        """On a lazy device, run the work that has piled up. `training` says that an optimizer step may follow."""

    def trainer_kit(self) -> TrainerKit | None:
        """Return the Trainer classes and options that `train` builds on, or None for transformers' own Trainer."""
        return None

    def synchronize(self, device: torch.device) -> None:
        """Wait until the device has finished its queued work."""
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)


def precision_problem(backend: Backend, precision: Precision, device: torch.device) -> str | None:
    """Return why a model cannot run in this precision on the device, or None if it can."""
    if precision is Precision.INT8:
        return backend.int8_problem(device)
    is_native = precision is Precision.FP32 or backend.supports(precision.dtype, device)
    return None if is_native else f"this {device.type.upper()} has no {precision} hardware"
