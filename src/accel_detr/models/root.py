"""The outermost forward: input placement, precision, graphs and compilation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from accel_detr.errors import one_line
from accel_detr.models.override import WatchesWeights
from accel_detr.models.precision import compute_dtype, float32_loss
from accel_detr.models.runtime import PRECISIONS
from accel_detr.models.tensors import map_tensors


class Root(WatchesWeights):
    shows_stock_signature = True

    @property
    def loss_function(self) -> Callable[..., Any]:
        return float32_loss(super().loss_function)  # type: ignore[misc]

    @loss_function.setter
    def loss_function(self, function: Callable[..., Any]) -> None:
        self._loss_function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Root):  # Accelerate keeps the bound method, also past `restore`
            return type(self).forward(self, *args, **kwargs)
        runtime = self._runtime
        weight = next(self.parameters(), None)
        if weight is None:  # a DataParallel replica, whose inputs are already in place
            device = next(self.buffers()).device
        else:
            device = weight.device
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))

        half = runtime.precision != "fp32"
        with torch.autocast(device.type, PRECISIONS[runtime.precision]) if half else nullcontext():
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                return self._stock_forward(*args, **kwargs)
            if torch.is_grad_enabled():
                runtime.cache.drop()
            elif runtime.graphs and not self.training:
                variant = ("graphs", compute_dtype(device, torch.float32))
                graphed = runtime.cache.get(self, variant, partial(runtime.backend.capture, self._stock_forward))
                return graphed(*args, **kwargs)
            return (self._compiled_forward if runtime.compile else self._stock_forward)(*args, **kwargs)

    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _compiled_forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        if runtime.compiled_forward is None:
            runtime.compiled_forward = runtime.backend.compile(self._stock_class.forward)
        try:
            return runtime.compiled_forward(self, *args, **kwargs)
        except Exception as error:
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise
            reason = f"torch.compile failed ({one_line(error)})"
        # Bad inputs fail in the compiler too. They raise their own error here, and leave compilation on.
        outputs = self._stock_forward(*args, **kwargs)
        runtime.compile = False
        runtime.decline("compile", reason)
        return outputs
