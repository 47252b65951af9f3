"""Makes N ranks take the step of one joint batch."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Totals(NamedTuple):
    """Counts summed over all ranks."""

    values: dict[str, Tensor]
    ranks: int

    def divisor(self, total: Tensor, least: float = 1.0) -> Tensor:
        """Return what a rank divides its own sum by.

        DDP's mean over the ranks then gives the joint sum over `total`.
        """
        return total.clamp(min=least) / self.ranks


def add_up(counts: dict[str, Tensor], dtype: torch.dtype, across_ranks: bool) -> Totals:
    """Sum the counts over the ranks if `across_ranks` is set, with one collective and no host read."""
    values = torch.stack([count.to(dtype) for count in counts.values()])
    ranks = dist.get_world_size() if across_ranks and dist.is_available() and dist.is_initialized() else 1
    if ranks > 1:
        dist.all_reduce(values)
    return Totals({name: values[index] for index, name in enumerate(counts)}, ranks)


def count_matches(counts: Tensor, queries: int) -> dict[str, Tensor]:
    """Count the boxes, and the matched and unmatched queries, in one set of predictions.

    The counts are the same for every set.
    """
    matched = counts.clamp(max=queries).sum()
    return {"boxes": counts.sum(), "matched": matched, "unmatched": len(counts) * queries - matched}
