"""What every benchmark returns."""

from dataclasses import dataclass, field

import torch

from accel_detr.bench.timing import Timing
from accel_detr.common.difference import Difference
from accel_detr.reference.hardware import cpu_name


@dataclass(frozen=True)
class Comparison:
    work: str
    setup: str
    stock: Timing
    optimized: Timing
    differences: dict[str, Difference]
    #: Evidence that the fast paths ran.
    fast_paths: str
    #: The peak memory of each side, where it was measured.
    peak_megabytes: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        return self.stock.median_ms / self.optimized.median_ms

    @property
    def agrees(self) -> bool:
        return all(difference.largest <= difference.allowed for difference in self.differences.values())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_name()}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)
