import itertools
import random

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from accel_detr.ops import linear_assignment

JUNK = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e30, 0.0])


def pairs(row, count, queries):
    """Checks the form of one problem's answer, and returns its (queries, targets)."""
    assert (row[count:] == -1).all()
    targets = (row >= 0).nonzero()[:, 0]
    assert len(targets) == len(set(row[targets].tolist())) == min(count, queries)
    assert ((row >= -1) & (row < queries)).all()
    return row[targets], targets


@pytest.mark.parametrize("seed", range(60))
def test_total_cost_equals_scipy_on_the_unpadded_problem(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    queries, room = draw.choice([1, 3, 20, 100]), draw.choice([1, 8, 32])
    cost = torch.randn(6, queries, room) * draw.choice([1e-3, 1, 1e3])
    cost = cost.round() if seed % 3 == 0 else cost  # ties
    cost = cost.to(draw.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]))
    counts = torch.tensor([0, room, *(draw.randint(0, room) for _ in range(4))])
    padded = torch.where(torch.arange(room) < counts[:, None, None], cost, JUNK[torch.randint(5, cost.shape)].to(cost))

    result = linear_assignment(padded, counts.int() if seed % 2 else counts)
    assert (result.shape, result.dtype) == ((6, room), torch.long)
    for matrix, count, row in zip(cost.double(), counts.tolist(), result, strict=True):
        best = matrix[linear_sum_assignment(matrix[:, :count])].sum().item()
        assert matrix[pairs(row, count, queries)].sum().item() == pytest.approx(best, rel=1e-12, abs=1e-12)


@pytest.mark.parametrize("seed", range(30))
def test_non_finite_costs_are_avoided_where_possible_and_spoil_nothing_else(seed):
    torch.manual_seed(seed)
    cost, counts = torch.randn(3, 4, 3) * [1, 1e30][seed % 2], torch.full((3,), 3)
    healthy = linear_assignment(cost, counts)
    cost[1] = torch.where(torch.rand(4, 3) < seed / 25, JUNK[torch.randint(3, (4, 3))], cost[1])
    result = linear_assignment(cost, counts)
    assert torch.equal(result[0::2], healthy[0::2])

    def badness(queries):
        chosen = cost[1, list(queries), [0, 1, 2]].double()
        return (~chosen.isfinite()).sum().item(), chosen[chosen.isfinite()].sum().item()

    best = min(map(badness, itertools.permutations(range(4), 3)))
    assert badness(pairs(result[1], 3, 4)[0].tolist()) == pytest.approx(best)


def test_costs_near_the_top_of_float64():
    cost = torch.tensor([[[1.7e308, -1.7e308], [-1.7e308, 1.7e308]]], dtype=torch.float64)
    assert linear_assignment(cost, torch.tensor([2])).tolist() == [[1, 0]]


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_problems(shape):
    result = linear_assignment(torch.zeros(shape), torch.full(shape[:1], shape[2]))
    assert torch.equal(result, torch.full((shape[0], shape[2]), -1))


@pytest.mark.parametrize(
    ("cost", "counts", "message"),
    [
        (torch.zeros(2, 5, 3), torch.tensor([1, 4]), r"counts\[1\] is 4"),
        (torch.zeros(2, 5, 3), torch.tensor([-1, 0]), r"counts\[0\] is -1"),
        (torch.zeros(5, 3), torch.tensor([1]), r"\[5, 3\]"),
        (torch.zeros(2, 5, 3), torch.tensor([1.0, 2.0]), "counts torch.float32"),
    ],
)
def test_bad_arguments_are_named(cost, counts, message):
    with pytest.raises(ValueError, match=message):
        linear_assignment(cost, counts)
