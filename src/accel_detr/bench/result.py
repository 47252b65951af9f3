"""What every benchmark returns."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from accel_detr.bench.timing import Timing
from accel_detr.reference.hardware import cpu_name


@dataclass(frozen=True)
class Difference:
    largest: float
    allowed: float

    @classmethod
    def between(cls, expected: Tensor, actual: Tensor, allowed: float) -> "Difference":
        expected, actual = expected.detach().float().cpu(), actual.detach().float().cpu()
        # Equal infinities agree; any other non-finite value does not.
        gaps = torch.where(expected == actual, 0, (expected - actual).abs()).nan_to_num(nan=torch.inf, posinf=torch.inf)
        return cls(gaps.max().item(), allowed)

    @classmethod
    def by_spread(cls, expected: Tensor, actual: Tensor, allowed: float) -> "Difference":
        """The root mean square difference, relative to the standard deviation of what was expected."""
        expected, actual = expected.detach().double().cpu(), actual.detach().double().cpu()
        gaps, finite = torch.where(expected == actual, 0, expected - actual), expected[expected.isfinite()]
        share = (gaps.square().sum() / finite.numel()).sqrt() / finite.std(correction=0)
        return cls(share.nan_to_num(nan=torch.inf, posinf=torch.inf).item() if gaps.any() else 0.0, allowed)

    @classmethod
    def by_norm(cls, expected: Tensor, actual: Tensor, allowed: float) -> "Difference":
        """Relative to the expected norm."""
        return cls(((actual - expected).double().norm() / expected.double().norm()).item(), allowed)


@dataclass(frozen=True)
class Comparison:
    work: str
    setup: str
    stock: Timing
    optimized: Timing
    differences: dict[str, Difference]
    #: Evidence that the fast paths ran.
    fast_paths: str
    #: Of each side, where it was measured.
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
