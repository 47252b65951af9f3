"""The CUDA solver against SciPy. ci/sanitize.sh and ci/cuda.sh also run this under sanitizers."""

import random

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import accel_detr
from accel_detr.reference.assignment import linear_assignment as on_the_host
from tests.support.ops import RecordedOps


def solve(cost, counts, device):
    with RecordedOps() as ops:
        result = accel_detr.ops.linear_assignment(cost.to(device), torch.tensor(counts, dtype=torch.int32).to(device))
    assert ops.count("accel_detr::linear_assignment") == 1
    assert (result.device, result.dtype, result.shape) == (device, torch.long, (len(cost), cost.shape[2]))
    return result.cpu()


def chosen_costs(cost, count, assignment):
    targets = (assignment >= 0).nonzero()[:, 0]
    assert len(targets) == len(assignment[targets].unique()) == min(count, len(cost))
    assert (targets < count).all()
    return cost[assignment[targets], targets].double()


def assert_optimal(cost, counts, device):
    for problem, count, assignment in zip(cost, counts, solve(cost, counts, device), strict=True):
        least = problem.double()[linear_sum_assignment(problem[:, :count].double())].sum()
        torch.testing.assert_close(chosen_costs(problem, count, assignment).sum(), least, rtol=1e-12, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_random_problems(gpu, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    queries, targets = draw.choice([1, 5, 31, 33, 100, 300]), draw.choice([1, 8, 16, 40])
    cost = [
        torch.randn(3, queries, targets),
        torch.randint(3, (3, queries, targets)).float(),  # ties
        torch.rand(3, queries, 1) + 0.01 * torch.rand(3, queries, targets),  # every target wants the same queries
        torch.randn(3, targets, queries).transpose(1, 2).double() * 1e300,
        torch.randn(3, queries, targets).bfloat16(),
    ][seed % 5]
    counts = [targets, draw.randint(0, targets), draw.randint(0, targets)]
    for problem, count in zip(cost, counts, strict=True):
        problem[:, count:] = draw.choice([torch.nan, -torch.inf, -1e30])
    assert_optimal(cost, counts, gpu)


@pytest.mark.parametrize(("queries", "targets"), [(1024, 3), (1025, 3), (3, 1100)])
def test_problems_at_and_past_the_size_of_shared_memory(gpu, queries, targets):
    assert_optimal(torch.rand(3, queries, targets), [targets, 2, targets], gpu)


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0), (2, 0, 0)])
def test_empty_problems(gpu, shape):
    assert (solve(torch.zeros(shape), [shape[2]] * shape[0], gpu) == -1).all()


@pytest.mark.parametrize("share", [0.3, 0.9, 1.0])
def test_non_finite_costs_are_avoided_as_on_the_host(gpu, share):
    cost, counts = torch.randn(4, 9, 12) * 1e37, [12, 6, 9, 7]
    spoilt = torch.rand(3, 9, 12) < share
    cost[:3][spoilt] = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, (int(spoilt.sum()),))]
    expected = on_the_host(cost, torch.tensor(counts))
    for problem, count, *assignments in zip(cost, counts, solve(cost, counts, gpu), expected, strict=True):
        got, wanted = (chosen_costs(problem, count, assignment) for assignment in assignments)
        assert got.isfinite().sum() == wanted.isfinite().sum()
        torch.testing.assert_close(got[got.isfinite()].sum(), wanted[wanted.isfinite()].sum())


def test_a_count_out_of_range_matches_nothing(gpu):
    assert solve(torch.eye(2).expand(3, 2, 2), [-1, 2, 3], gpu).tolist() == [[-1, -1], [1, 0], [-1, -1]]


def test_counts_on_the_host_are_checked(gpu):
    if gpu.type == "cpu":
        pytest.skip("the emulator has no second device")
    cost = torch.eye(2, device=gpu)[None]
    assert accel_detr.ops.linear_assignment(cost, torch.tensor([2])).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="room for 2"):
        accel_detr.ops.linear_assignment(cost, torch.tensor([3]))


def test_opcheck(gpu):
    arguments = (torch.rand(2, 5, 3, device=gpu), torch.tensor([3, 1], device=gpu))
    assert set(torch.library.opcheck(torch.ops.accel_detr.linear_assignment, arguments).values()) == {"SUCCESS"}
