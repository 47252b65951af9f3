"""Binds Gaudi's bridge to the backend interface."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.backend import Backend, Forward, TensorFunction, TrainerKit
from accel_detr.errors import InputError
from accel_detr.hpu import bridge, graph, lazy_lock, optimizer_hooks
from accel_detr.hpu.deformable import bilinear_with_gathered_gradient
from accel_detr.hpu.training import plain_trainer_kit
from accel_detr.reference import deformable
from accel_detr.reference.deformable import Shapes

_HIDDEN = -1e9  # what the bridge tests FusedSDPA with


@torch.compiler.assume_constant_result  # runs for real, and not traced, under torch.compile
def _is_first_gaudi() -> bool:
    """Tell whether the device is a first-generation Gaudi, which has neither fp16 nor FusedSDPA."""
    return bridge.get().device_name == "GAUDI"


class HpuBackend(Backend):
    name = "hpu"
    priority = 20
    device_type = "hpu"
    autocasts_arithmetic = True
    compiles_in_place_of_graphs = True
    compiles_each_shape = True
    fuses_optimizers = False

    _fused_sdpa: Any
    _sampler: deformable.Sampler

    def __init__(self) -> None:
        self._fused_sdpa, self._is_lazy = None, False

    def __reduce__(self) -> tuple[Any, ...]:
        return _connected, (type(self),)

    def unavailable_reasons(self) -> list[str]:
        if problem := bridge.problem():
            return [problem]
        # Kept here, because torch.compile cannot look into the bridge's cache.
        self._fused_sdpa, self._is_lazy = bridge.get().fused_sdpa, bridge.get().is_lazy
        native = bridge.get().differentiates_grid_sample
        self._sampler = deformable.bilinear if native else bilinear_with_gathered_gradient
        return []

    def unsupported_options(self) -> dict[str, str]:
        if bridge.get().is_lazy:
            return {"compile": "the Gaudi bridge is in lazy mode, and torch.compile needs PT_HPU_LAZY_MODE=0"}
        return {"graphs": "the Gaudi bridge is in eager mode, and HPU graphs need PT_HPU_LAZY_MODE=1"}

    def device_for(self, current: torch.device) -> torch.device:
        # A process has one Gaudi, which the bridge picks by LOCAL_RANK when it is imported.
        return current if current.type == self.device_type else torch.device(self.device_type)

    def supports(self, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype == torch.bfloat16 or not _is_first_gaudi()

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        if query.device.type != self.device_type or (mask is not None and mask.requires_grad) or _is_first_gaudi():
            return super().attention(query, key, value, mask, scale, dropout)
        if mask is not None:
            mask = mask.clamp(min=max(_HIDDEN, torch.finfo(mask.dtype).min / 2))
            mask = mask[(None,) * (4 - mask.ndim)].expand(query.shape[0], -1, -1, -1).contiguous()
        width = value.shape[-1]
        if width < query.shape[-1]:  # Conditional DETR's values are half as wide as its keys
            value = F.pad(value, (0, query.shape[-1] - width))
        # Recomputing is its default. Left to look that up, it would break a compiled graph.
        output = self._fused_sdpa.apply(
            query.contiguous(), key.contiguous(), value.contiguous(), mask, dropout, False, scale, "None", True
        )
        return output[..., :width]

    def deformable_attention(
        self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
    ) -> Tensor:
        return deformable.deformable_attention(value, shapes, locations, weights, points, discrete, self._sampler)

    def capture(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: Any) -> TensorFunction:
        return graph.HpuGraph(function, inputs)

    def is_in_callers_graph(self) -> bool:
        return self._is_lazy and graph.is_in_callers_graph()

    def release_forward(self, module: nn.Module) -> bool:
        return graph.unwrap(module)

    def turn(self) -> AbstractContextManager[Any]:
        return lazy_lock.turn() if self._is_lazy and not torch.compiler.is_compiling() else nullcontext()

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device.type != device.type and self.is_in_callers_graph():
            raise InputError(
                f"An input is on {tensor.device}, and a graph of your own would replay its first values for ever. "
                'Move inputs with .to("hpu"), or leave the model unwrapped and pass graphs=True to optimize.'
            )
        return tensor.to(device)

    def compile(self, forward: Forward) -> Forward:
        return torch.compile(forward, backend="hpu_backend", dynamic=False)

    def mark_step(self, training: bool = False) -> None:
        if bridge.get().is_lazy:
            if training:
                optimizer_hooks.mark_optimizer_steps(self)
            with lazy_lock.turn():
                bridge.get().mark_step()

    def trainer_kit(self) -> TrainerKit:
        return plain_trainer_kit(self)

    def synchronize(self, device: torch.device) -> None:
        with self.turn():
            bridge.get().hpu.synchronize()


def _connected(kind: type[HpuBackend]) -> HpuBackend:
    backend = kind()
    backend.unavailable_reasons()
    return backend
