"""The outermost forward: labels, input placement, precision, graphs and compilation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from accel_detr.errors import one_line
from accel_detr.losses.criterion import Criterion
from accel_detr.losses.targets import prepare_targets
from accel_detr.models.override import WatchesWeights, by_name
from accel_detr.models.precision import compute_dtype, float32_loss
from accel_detr.models.runtime import PRECISIONS
from accel_detr.models.tensors import first_parameter, map_tensors


class Root(WatchesWeights):
    shows_stock_signature = True

    @property
    def loss_function(self) -> Callable[..., Any]:
        criterion = self._criterion()
        if criterion is None:
            return float32_loss(super().loss_function)  # type: ignore[misc]
        across_ranks = self.training and torch.is_grad_enabled()
        return float32_loss(criterion(self._runtime.backend.linear_assignment, across_ranks))

    @loss_function.setter
    def loss_function(self, function: Callable[..., Any]) -> None:
        self._loss_function = function

    def _criterion(self) -> type[Criterion] | None:
        """Ours, unless the user has set a loss of their own."""
        return None if "_loss_function" in self.__dict__ else self._runtime.criterion

    def _with_padded_labels(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Before they move to the device, where checking them would stall it."""
        # A user's subclass may read the list in its own forward. The criterion then pads it.
        if self._criterion() is None or not self.__module__.startswith("transformers."):
            return None
        named = by_name(self, args, kwargs)
        if named.get("labels") is None:
            return None
        queries = self.config.num_queries * max(1, getattr(self.config, "num_patterns", 1))
        return {**named, "labels": prepare_targets(named["labels"], self.config.num_labels, queries)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Root):  # Accelerate keeps the bound method, also past `restore`
            return type(self).forward(self, *args, **kwargs)
        runtime = self._runtime
        named = self._with_padded_labels(args, kwargs)
        if named is not None:
            args, kwargs = (), named
        weight = first_parameter(self)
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
