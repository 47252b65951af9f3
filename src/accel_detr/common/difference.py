"""How far a result is from the expected one, and how far it may be."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
        """Return the root mean square difference, relative to the standard deviation of what was expected."""
        expected, actual = expected.detach().double().cpu(), actual.detach().double().cpu()
        gaps, finite = torch.where(expected == actual, 0, expected - actual), expected[expected.isfinite()]
        share = (gaps.square().sum() / finite.numel()).sqrt() / finite.std(correction=0)
        return cls(share.nan_to_num(nan=torch.inf, posinf=torch.inf).item() if gaps.any() else 0.0, allowed)

    @classmethod
    def by_norm(cls, expected: Tensor, actual: Tensor, allowed: float) -> "Difference":
        """Return the norm of the difference, relative to the expected norm."""
        return cls(((actual - expected).double().norm() / expected.double().norm()).item(), allowed)
