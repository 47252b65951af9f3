"""Records one call as an HPU graph, and replays it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel_detr.backend import TensorFunction
from accel_detr.hpu import bridge


class _Holder(nn.Module):
    """`wrap_in_hpu_graph` replaces a module's forward for good, so it gets this one and not the user's."""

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
        inputs = _plain_copies(inputs)
        function(inputs)
        bridge.get().mark_step()  # or the pending work would become part of the graph
        self._holder = bridge.get().hpu.wrap_in_hpu_graph(_Holder(function), max_graphs=1)
        self._holder(*inputs)
        if self._holder.error is not None:
            self._holder.clear_cache()
            raise self._holder.error

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._holder(*_plain_copies(inputs))

    def __del__(self) -> None:
        # The wrapper refers to itself, so the device's memory would otherwise wait for the garbage collector.
        if hasattr(self, "_holder"):
            self._holder.clear_cache()


def _plain_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The bridge would want another graph for a view."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
