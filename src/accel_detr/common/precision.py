"""The number formats that a model can run in."""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any

import torch

from accel_detr.common.autocast import autocast, is_autocasting
from accel_detr.errors import InputError


class Precision(str, Enum):
    """A number format that a model can run in. Each member equals its name, as `optimize` takes it."""

    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    INT8 = "int8"

    __str__ = str.__str__

    @classmethod
    def named(cls, name: str) -> "Precision":
        if name not in list(cls):
            raise InputError(f"Unknown precision {name!r}. Choose one of: {', '.join(cls)}, auto.")
        return cls(name)

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        """Return the precision of a half-precision type, and fp32 for any other type."""
        if dtype == torch.bfloat16:
            return cls.BF16
        return cls.FP16 if dtype == torch.float16 else cls.FP32

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of the tensors that pass between layers."""
        if self is Precision.BF16:
            return torch.bfloat16
        return torch.float16 if self is Precision.FP16 else torch.float32

    def applied(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return a context that turns autocast on for half precision.

        The others leave the caller's autocast as it is.
        """
        return nullcontext() if self.dtype == torch.float32 else autocast(device.type, self.dtype)

    def in_effect(self, device: torch.device) -> "Precision":
        """Return the precision that a layer of a model in this precision runs in right now.

        The two can differ, since heads turn autocast off, and callers turn it on.
        """
        if is_autocasting(device):
            return Precision.of(torch.get_autocast_dtype(device.type))
        return self if self is Precision.INT8 else Precision.FP32
