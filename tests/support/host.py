"""Finds the places where a forward would wait for an accelerator, or send it something."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from tests.support.ops import RecordedOps

_UNDISPATCHED_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__}


class PythonReads(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __init__(self, found):
        super().__init__()
        self.found = found
        self.host_scalars = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _UNDISPATCHED_READS:
            self.found.append(func.__name__)
        result = func(*args, **(kwargs or {}))
        # Like a Python number, a scalar that is made for no device is passed to kernels by value.
        if func is torch.tensor and result.ndim == 0 and "device" not in (kwargs or {}):
            self.host_scalars.append(result)
        return result


def depends_on_data(func, args):
    if func.name() in ("aten::index.Tensor", "aten::index_put_", "aten::index_put"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


@contextlib.contextmanager
def host_traffic():
    """Yields (reads, uploads), which are filled in on exit."""
    reads, uploads = [], []
    with PythonReads(reads) as python, RecordedOps() as ops:
        yield reads, uploads
    assert ops.calls
    reads += [func.name() for func, args, _ in ops.calls if depends_on_data(func, args)]
    from_python = [result for *_, result in ops.named("lift_fresh")]
    uploads += [tuple(t.shape) for t in from_python if not any(t is scalar for scalar in python.host_scalars)]
