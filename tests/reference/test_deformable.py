"""The reference against transformers' two implementations."""

import pytest
import torch
from torch.testing import assert_close
from transformers.models.rt_detr_v2.modeling_rt_detr_v2 import multi_scale_deformable_attention_v2

from accel_detr.bench.stock import stock_deformable_attention
from accel_detr.reference.deformable import deformable_attention
from tests.support.deformable import assert_solved, problem, random_problem


@pytest.mark.parametrize("seed", range(25))
def test_equals_rt_detr_v2(seed):
    def stock(value, shapes, locations, weights, points, discrete):
        method = "discrete" if discrete else "default"
        return multi_scale_deformable_attention_v2(value, shapes, locations, weights, points, method)

    case = random_problem(seed)
    assert_solved(case.solve(stock), case.exact())
    assert_solved(case.solve(deformable_attention), case.exact())


def test_equals_deformable_detr():
    def stock(value, shapes, locations, weights, *_):
        return stock_deformable_attention(value, shapes, locations.unflatten(3, (2, 3)), weights.unflatten(3, (2, 3)))

    case = problem(points=(3, 3))
    assert_solved(case.solve(stock), case.exact())


def test_by_hand():
    value = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1)
    locations = torch.tensor([[0.5, 0.5], [0.75, 0.25], [0.0, 0.25], [0.2, 0.9]]).view(1, 4, 1, 1, 2)
    arguments = (value, [(2, 2)], locations, torch.ones(1, 4, 1, 1), [1])
    assert_close(deformable_attention(*arguments, False).flatten(), torch.tensor([2.5, 2, 0.5, 3 * 0.9 * 0.7]))
    assert deformable_attention(*arguments, True).flatten().tolist() == [4, 4, 3, 3]
