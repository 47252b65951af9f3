"""Records the operators that really ran."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel_detr.cpu.onednn import onednn_problem

HAS_ONEDNN = torch.backends.mkldnn.is_available()
needs_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="this torch has no oneDNN")


class RecordedOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            onednn_problem(dtype)  # its self-check would be counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, result))
        return result

    def named(self, fragment):
        return [call for call in self.calls if fragment in call[0].name()]

    def count(self, fragment):
        return len(self.named(fragment))

    def fused_convolutions(self):
        return self.count("_convolution_pointwise") + self.count("accel_detr_cpu::convolve")

    def __repr__(self):
        return repr(Counter(func.name() for func, *_ in self.calls))
