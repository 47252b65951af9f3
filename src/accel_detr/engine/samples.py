"""Notices edits that leave no trace on a tensor, such as those through `.data`, by a few of its values."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from accel_detr.backend import Backend
from accel_detr.common.tensors import is_plain_parameter

VALUES_OF_A_TENSOR = 16
#: On an accelerator, each tensor costs time in each call, so only this many are watched.
TENSORS_ON_A_DEVICE = 32
_VALUES_ON_A_DEVICE = 4
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fall in every row and column alike
_PLACES = np.arange(VALUES_OF_A_TENSOR) * _GOLDEN_RATIO % 1


def _can_be_sampled(tensor: Tensor) -> bool:
    is_plain = is_plain_parameter(tensor) or (type(tensor) is Tensor and tensor.layout is torch.strided)
    return is_plain and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _is_dense(tensor: Tensor) -> bool:
    """Tell whether its values fill one aligned block of memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return span == tensor.numel() and tensor.data_ptr() != 0 and tensor.data_ptr() % 2 == 0


class HostSamples:
    """Reads a few values of each tensor in the host's memory, all in one native call.

    The caller checks first that no tensor has moved, since a storage that is resized frees its memory.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # These keep the memory alive, even if a parameter is given other data.
        self._held = [t.detach() for t in tensors if t.is_cpu and _can_be_sampled(t) and _is_dense(t)]
        self._memory = np.zeros(0, np.uint16)
        self._places = np.zeros(0, np.intp)
        if not self._held:
            return
        starts, counts, sizes = np.array([(t.data_ptr(), t.numel(), t.element_size()) for t in self._held]).T[..., None]
        addresses = starts + (_PLACES * counts).astype(np.int64) * sizes
        # A value's first and last two bytes, which hold its sign and its smallest change.
        addresses = np.unique([addresses, addresses + sizes - 2])
        # One array spans all the tensors, and whatever lies between them. Only the places are ever read.
        self._places = ((addresses - addresses[0]) // 2).astype(np.intp)
        span = ctypes.c_uint16 * (int(self._places[-1]) + 1)
        self._memory = np.frombuffer(memoryview(span.from_address(int(addresses[0]))), np.uint16)

    def read(self) -> bytes:
        return self._memory.take(self._places).tobytes()


class DeviceSamples:
    """Copies a few values of some of a model's weights to the host, without waiting for them."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        weights = [one for one in model.parameters() if _can_be_sampled(one) and one.is_contiguous() and one.ndim > 1]
        weights = [one for one in weights if (one.device, one.dtype) == (weights[0].device, weights[0].dtype)]
        weights = weights[:: len(weights) // TENSORS_ON_A_DEVICE + 1]
        self._views = [weight.detach().view(-1)[weight.numel() // 2 :][:_VALUES_ON_A_DEVICE] for weight in weights]
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._versions = self._read_versions()
        self._backend = backend
        self._first: Callable[[], bytes] | None = None
        #: For the owner: what `start` returned in the last call.
        self.last_check: Callable[[], bool] = lambda: False

    def _read_versions(self) -> list[int | None]:
        return [getattr(weight, "_version", None) for weight in self._versioned]

    def are_outdated(self) -> bool:
        """Tell whether a weight has had an ordinary edit, which fingerprints notice by themselves."""
        return self._read_versions() != self._versions

    def start(self) -> Callable[[], bool]:
        """Start copying the values to the host.

        Return a function that waits for them and tells whether they differ from the first copy.
        """
        if not self._views:
            return lambda: False
        copy = self._backend.download(torch.cat(self._views))
        values = cache(lambda: copy().view(torch.uint8).numpy().tobytes())
        first = self._first = self._first or values
        return lambda: values() != first()
