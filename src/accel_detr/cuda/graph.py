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
    """Graphs of one model share their working memory, so they must not overlap."""

    stream: torch.cuda.Stream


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
                self._outputs = self._record(function, sibling)

    def _record(self, function: TensorFunction, sibling: "CudaGraph | None") -> Sequence[Tensor]:
        pool = sibling._graph.pool() if sibling else torch.cuda.graph_pool_handle()
        # thread_local lets other threads, such as a data loader's, go on using the GPU.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = function(self._inputs)
            self._graph.capture_end()
        except BaseException:
            self._abandon(pool)
            raise
        return outputs

    def _abandon(self, pool: Any) -> None:
        """When CUDA has invalidated a capture, torch leaves its allocator and its random generator capturing."""
        with contextlib.suppress(RuntimeError):  # these would hide the cause
            return self._graph.capture_end()
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self._device.index, pool)
        with contextlib.suppress(RuntimeError):
            harmless = torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="thread_local")
            self._inputs[0].clone()
            harmless.capture_end()

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._turn.stream:
            stream.wait_stream(self._turn.stream)
            self._turn.stream = stream
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
            if stream != self._home:
                own.record_stream(stream)
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._outputs


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator shares memory between captures only if they use the same stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Has cuBLAS allocate its workspace in the graph's pool, as Inductor does. Others may free the usual one."""
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    clear()
    try:
        yield
    finally:
        clear()
