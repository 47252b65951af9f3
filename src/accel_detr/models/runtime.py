"""The state that all replaced modules of one model share."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from accel_detr.backend import Backend, Forward
from accel_detr.errors import Notice
from accel_detr.losses.criterion import Criterion
from accel_detr.weight_cache import WeightCache

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(eq=False)
class Runtime:
    backend: Backend
    backend_reason: str
    precision: str = "fp32"
    graphs: bool = False
    compile: bool = False
    #: Option -> why it was not applied.
    declined: dict[str, str] = field(default_factory=dict)
    #: Why the backend's native kernels are missing, if this model would use them.
    kernel_problem: str | None = None
    criterion: type[Criterion] | None = None
    cache: WeightCache = field(default_factory=WeightCache)
    compiled_forward: Forward | None = None

    def decline(self, option: str, reason: str, stacklevel: int = 2) -> None:
        self.declined[option] = reason
        warnings.warn(f"accel_detr: {option} is off: {reason}.", Notice, stacklevel=stacklevel + 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "compiled_forward": None}
