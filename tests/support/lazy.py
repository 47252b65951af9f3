"""PyTorch's lazy-tensor device, which like a Gaudi compiles a graph for every new sequence of ops and shapes."""

import functools
import os
import tempfile

import pytest
import torch
from torch.overrides import TorchFunctionMode


@functools.cache
def _graph_log():
    return tempfile.NamedTemporaryFile("r")


def distinct_graphs():
    """So far. The device's count of compilations also grows, at random, with graphs that it has seen."""
    _graph_log().seek(0)
    return len({line for line in _graph_log() if line.startswith("Hashes")})


@functools.cache
def start():
    """Returns the modules torch._lazy and torch._lazy.metrics."""
    os.environ.update(LTC_SAVE_TENSORS_FILE=_graph_log().name, LTC_SAVE_TENSORS_FMT="text")
    pytest.importorskip("torch._lazy.ts_backend").init()
    return pytest.importorskip("torch._lazy"), pytest.importorskip("torch._lazy.metrics")


class WorkingSplits(TorchFunctionMode):
    """On this device, arithmetic on the results of split, chunk and unbind lands on the CPU. Slices do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.split, torch.Tensor.split, torch.Tensor.chunk, torch.Tensor.unbind):
            return result
        position = 1 if func is torch.Tensor.unbind else 2
        tensor, dim = args[0], args[position] if len(args) > position else (kwargs or {}).get("dim", 0)
        if func is torch.Tensor.unbind:
            return tuple(tensor.select(dim, index) for index in range(len(result)))
        sizes = [part.shape[dim] for part in result]
        return tuple(tensor.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))
