"""Records one call as an HPU graph, and replays it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.backend import TensorFunction
from accel_detr.hpu import bridge, lazy_lock


class _Holder(nn.Module):
    """A throwaway module whose forward calls a function once, to be recorded.

    `wrap_in_hpu_graph` replaces a module's forward for good, so it gets this one and not the user's.
    """

    def __init__(self, function: TensorFunction) -> None:
        super().__init__()
        self.function: TensorFunction | None = function
        self.error: BaseException | None = None

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        function, self.function = self.function, None  # the graph must not keep the model alive
        if function is None:
            raise RuntimeError("The bridge did not replay its graph. Call optimize with graphs=False.")
        try:
            return function(inputs)
        except BaseException as error:  # raising it here would leave the bridge capturing
            self.error = error
            return []


class HpuGraph:
    def __init__(self, function: TensorFunction, inputs: Sequence[Tensor]) -> None:
        with lazy_lock.turn():
            inputs = _plain_copies(inputs)
            function(inputs)
            bridge.get().mark_step()  # or the pending work would become part of the graph
            self._holder = bridge.get().hpu.wrap_in_hpu_graph(_Holder(function), max_graphs=1)
            # Destroying any graph ends the capture in progress. This also keeps it from the garbage collector.
            weakref.finalize(self, lazy_lock.outside_captures, self._holder.clear_cache).atexit = False
            self._holder(*inputs)
        error, self._holder.error = self._holder.error, None
        if error is not None:
            raise error

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._holder(*_plain_copies(inputs))


def is_in_callers_graph() -> bool:
    return lazy_lock.graph_wrapper_caller() not in (None, __name__)


def unwrap(module: nn.Module) -> bool:
    """Undo `wrap_in_hpu_graph`, which the bridge cannot do. Return whether the module was wrapped."""
    forward: Any = vars(module).get("forward")
    is_wrapped = getattr(forward, "__globals__", {}).get("__name__") == lazy_lock.BRIDGE_GRAPHS
    if not (is_wrapped and hasattr(forward, "__wrapped__")):
        return False
    lazy_lock.outside_captures(vars(module).get("clear_cache", lambda: None))
    module.forward = inner = forward.__wrapped__
    if getattr(inner, "__self__", None) is module and inner.__name__ == "forward":
        del module.forward
    unwrap(module)  # it may have been wrapped twice
    return True


def _plain_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies of the tensors. The bridge would want another graph for a view."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
