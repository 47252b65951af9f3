"""Records one call as a CUDA graph, and replays it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import TensorFunction


@dataclass
class _Turn:
    """The state that one model's graphs share: the stream that was last used, and the latest graph.

    They share their working memory, so they must not overlap.
    """

    stream: torch.cuda.Stream
    #: The next capture takes its pool. None after a failure, which may leave torch unable to record to that pool again.
    latest: torch.cuda.CUDAGraph | None = None


#: Before 2.14, torch's allocators keep a pointer to a graph whose capture failed. These hold no memory of the GPU.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class CudaGraph:
    def __init__(self, function: TensorFunction, inputs: Sequence[Tensor], sibling: "CudaGraph | None") -> None:
        self._inputs, self._device = inputs, inputs[0].device
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        caller, side = torch.cuda.current_stream(self._device), _capture_stream(self._device)
        self._home = caller
        self._turn: _Turn = sibling._turn if sibling else _Turn(caller)
        side.wait_stream(caller)
        # Not torch.cuda.graph, which leaves its stream current after a failure.
        with torch.cuda.device(self._device), torch.cuda.stream(side):
            try:
                function(inputs)  # cuBLAS and cuDNN set themselves up for each stream
            finally:
                torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()  # no memory can be freed once the capture has begun
            with _own_cublas_workspace():
                self._outputs = self._record(function)

    def _record(self, function: TensorFunction) -> Sequence[Tensor]:
        pool = self._turn.latest.pool() if self._turn.latest else torch.cuda.graph_pool_handle()
        # thread_local lets other threads allocate and launch. One that synchronises the device still spoils this.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = function(self._inputs)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # this would hide the cause
                self._end_capture(pool)
            raise
        self._end_capture(pool)
        self._turn.latest = self._graph
        return outputs

    def _end_capture(self, pool: Any) -> None:
        """End the capture.

        If that fails, clean up torch's state and raise. When CUDA has invalidated a capture, torch leaves its random
        generator capturing, and some releases leave more.
        """
        try:
            return self._graph.capture_end()
        except RuntimeError:
            self._turn.latest = None
            if torch.__version__ >= "2.14":  # it releases the pool itself, and twice would corrupt the count
                self._graph.reset()
            else:
                _failed_graphs.append(self._graph)
                for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool", "_cuda_releasePool"):
                    with contextlib.suppress(AttributeError, RuntimeError):
                        getattr(torch._C, name)(self._device.index, pool)
            with contextlib.suppress(RuntimeError):
                harmless = torch.cuda.CUDAGraph()
                harmless.capture_begin(capture_error_mode="thread_local")
                self._inputs[0].clone()
                harmless.capture_end()
            raise

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._turn.stream:
            stream.wait_stream(self._turn.stream)
            self._turn.stream = stream
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
            if stream != self._home:
                own.record_stream(stream)
        self._graph.replay()  # on the graph's own device
        return self._outputs


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream that all captures on this device use.

    The allocator shares memory between captures only if they use the same stream.
    """
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS allocate its workspace in the graph's pool, as Inductor does. Others may free the usual one."""
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    clear()
    try:
        yield
    finally:
        clear()
