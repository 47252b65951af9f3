"""Makes two forms of a model open the same ReLUs, so that their gradients can be compared.

Of a million inputs to ReLUs, a few lie within rounding of zero. One that tips moves small gradients by per cents.
"""

import contextlib
from unittest import mock

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from accel_detr.cpu.backend import CpuBackend


class RecordedRectifiers(TorchFunctionMode):
    """Notes which units each ReLU lets through, whether it is torch's or fused into one of our convolutions."""

    def __init__(self):
        super().__init__()
        self.masks, self._is_in_convolution = [], False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is F.relu and not self._is_in_convolution:
            self.masks.append(result > 0)
        return result

    @contextlib.contextmanager
    def recording(self):
        convolve = CpuBackend.learning_conv

        def recorded(backend, conv, *operands):
            with mock.patch.object(self, "_is_in_convolution", True):
                result = convolve(backend, conv, *operands)
            if conv.activation == "relu":
                self.masks.append(result > 0)
            return result

        with mock.patch.object(CpuBackend, "learning_conv", recorded), self:
            yield


class SameRectifiers(TorchFunctionMode):
    """Lets the recorded units through, after checking that only inputs near zero would have gone the other way."""

    def __init__(self, masks):
        super().__init__()
        self._masks = iter(masks)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.relu:
            return func(*args, **(kwargs or {}))
        x, mask = args[0], next(self._masks)
        if x.shape != mask.shape:  # a box head, which we run on the selected tokens alone
            return F.relu(x)
        assert (x[mask != (x > 0)].abs() <= 1e-3 * x.std()).all()
        return x * mask
