"""Watches a forward while it is being captured as a graph."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from accel_detr.common.tensors import is_plain_parameter

_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal", "allclose"}
_HOST_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "new_tensor"}


class CaptureError(Exception):
    """A call that works could not be recorded."""


class Recording(TorchFunctionMode):
    """Refuses host reads, which a graph would freeze, and keeps autocast's casts of weights out of the graph.

    Backends run a function once before they record it, so both happen before the recording begins. Weights that
    learn must be cast inside the graph, and come with no `cast_weights`.
    """

    def __init__(self, device: torch.device, cast_weights: dict[Hashable, Tensor] | None) -> None:
        super().__init__()
        self._device, self._cast_weights = device, cast_weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self._involves_the_host(name, args, kwargs or {}):
            raise CaptureError(f"the model exchanges data with the host, through {name}")
        if func in (F.linear, F.conv2d) and torch.is_autocast_enabled(self._device.type):
            args = tuple(map(self._cast_once, args))
        return func(*args, **(kwargs or {}))

    def _involves_the_host(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if not args or not isinstance(args[0], Tensor):
            return name in ("tensor", "as_tensor") and kwargs.get("device") is not None
        if name == "to":
            targets = [torch.device(t) for t in (*args[1:], kwargs.get("device")) if isinstance(t, str | torch.device)]
            return any(target.type != args[0].device.type for target in targets)
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
        reads = name in _HOST_READS or (name == "where" and len(args) + len(kwargs) == 1)
        return reads and args[0].device == self._device

    def _cast_once(self, operand: Any) -> Any:
        if self._cast_weights is None or not is_plain_parameter(operand) or operand.dtype != torch.float32:
            return operand
        key = (id(operand), torch.get_autocast_dtype(self._device.type))
        if key not in self._cast_weights:
            self._cast_weights[key] = operand.to(key[1])
        return self._cast_weights[key]


class WithoutHostDraws(TorchFunctionMode):
    """Refuses random draws on the host, which a graph would freeze.

    transformers draws for layer drop even at a rate of 0, so that draw returns 1.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.rand and not kwargs and len(args) == 1 and args[0] == []:
            return 1.0
        if func in (torch.rand, torch.randn, torch.randint, torch.randperm) and "device" not in (kwargs or {}):
            raise CaptureError("the model draws random numbers on the host")
        return func(*args, **(kwargs or {}))
