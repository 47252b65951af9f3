"""Exact linear assignment on the host, with one transfer of a fixed shape each way."""

import numpy as np
import torch
from torch import Tensor

from accel_detr.errors import InputError


@torch.compiler.disable
def linear_assignment(cost: Tensor, counts: Tensor) -> Tensor:
    """Assign queries to targets at the least total cost, with SciPy.

    [N,Q,T] padded costs, [N] real target counts -> [N,T] query of each target, -1 where there is none.
    """
    from scipy.optimize import linear_sum_assignment  # half a second that inference need not spend

    problems, queries, targets = cost.shape
    costs, sizes = _to_host(cost.detach().to(torch.promote_types(cost.dtype, torch.float32)), counts)
    assignment = np.full((problems, targets), -1)
    tame = costs.dtype == np.float32 and np.isfinite(costs).all()
    check_counts(sizes, targets)
    for index, count in enumerate(sizes):
        if count and queries:
            problem = costs[index, :, :count]
            chosen, assigned = linear_sum_assignment(problem if tame else _finite(problem))
            assignment[index, assigned] = chosen
    return torch.from_numpy(assignment).to(cost.device, torch.long)


def check_arguments(cost: Tensor, counts: Tensor) -> None:
    if cost.ndim != 3 or counts.shape != cost.shape[:1] or not cost.is_floating_point() or counts.is_floating_point():
        raise InputError(
            "linear_assignment: cost must be floating-point [N,Q,T] and counts integer [N]. Got cost "
            f"{cost.dtype} {list(cost.shape)} and counts {counts.dtype} {list(counts.shape)}."
        )


def check_counts(counts: list[int], targets: int) -> None:
    for index, count in enumerate(counts):
        if not 0 <= count <= targets:
            raise InputError(f"linear_assignment: counts[{index}] is {count}, but cost has room for {targets} targets.")


def _to_host(cost: Tensor, counts: Tensor) -> tuple[np.ndarray, list[int]]:
    if counts.is_cpu:
        return cost.cpu().numpy(), counts.tolist()
    together = torch.cat([cost.flatten(1), counts[:, None].to(cost)], 1).cpu().numpy()
    return together[:, :-1].reshape(cost.shape), together[:, -1].astype(int).tolist()


def _finite(cost: np.ndarray) -> np.ndarray:
    """Return the costs, rescaled, with each non-finite entry dearer than any choice among the rest.

    It is no dearer than that, since the rest must still count.
    """
    usable = np.isfinite(cost)
    cost = np.where(usable, cost, 0).astype(np.float64)
    cost = np.ldexp(cost, -np.frexp(np.abs(cost).max())[1])  # exactly into (-1, 1), so that no sum overflows
    return np.where(usable, cost, 2.0 * min(cost.shape) + 1)
