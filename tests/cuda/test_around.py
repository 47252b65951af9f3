"""The kernel that also does deformable attention's softmax and locations, against the float64 reference."""

import random

import pytest
import torch
from torch.testing import assert_close

from accel_detr.cuda import CudaBackend, deformable
from accel_detr.reference.placement import Placement, attend
from tests.support.ops import RecordedOps

SHAPES = [(5, 4), (2, 3)]


def problem(dtype=torch.float32, channels=8, shapes=SHAPES, points=(3, 2), grid=(2, 5, 3), box=(2, 2), **options):
    batch, queries, heads = grid
    value = torch.randn(batch, sum(height * width for height, width in shapes), heads, channels).to(dtype)
    offsets, scores = torch.randn(*grid, sum(points), 2).to(dtype), (3 * torch.randn(*grid, sum(points))).to(dtype)
    return value, shapes, Placement(torch.rand(batch, queries, *box), offsets, scores, points, **options)


def run(device, value, shapes, placement, keeps_weights=True):
    there = Placement(*(part.to(device) if torch.is_tensor(part) else part for part in placement))
    return CudaBackend().deformable_attention_around(value.to(device), shapes, there, keeps_weights)


def assert_right(device, value, shapes, placement):
    with RecordedOps() as ops:
        output, weights = run(device, value, shapes, placement)
    assert (ops.count("deformable_attention_around"), output.dtype) == (1, value.dtype)
    for actual, expected in zip((output, weights), attend(value.double(), shapes, placement), strict=True):
        assert_close(actual.cpu().double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", list(deformable.VALUE_TYPES), ids=str)
@pytest.mark.parametrize("channels", [3, 16, 32, 72])
def test_every_variant(gpu, dtype, channels):
    assert_right(gpu, *problem(dtype, channels, points=(7, 12)))
    assert_right(gpu, *problem(dtype, channels, box=(1, 4), scale=0.3, spread=torch.rand(5)))


@pytest.mark.parametrize("seed", range(16))
def test_random_problems(gpu, seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(deformable, "_THREADS_THAT_FILL_A_GPU", 2 ** (seed % 13))  # so that slices vary too
    deformable._forward_problem.cache_clear()
    shapes = [(draw.randint(1, 7), draw.randint(1, 7)) for _ in range(draw.randint(1, 4))]
    points, grid = [draw.randint(1, 11) for _ in shapes], [draw.randint(1, most) for most in (3, 9, 4)]
    box = draw.choice([1, len(shapes)]), draw.choice([2, 4])
    value, _, placement = problem(torch.float32, draw.choice([3, 8, 32]), shapes, points, grid, box, scale=0.25)
    visible = torch.rand(value.shape[:2]) < 0.7 if seed % 2 else None
    assert_right(gpu, value, shapes, placement._replace(discrete=seed % 3 == 0, visible=visible))


def test_offsets_and_scores_may_be_columns_of_one_product(gpu):
    value, shapes, placement = problem(torch.float16)
    joined = torch.cat([placement.offsets.flatten(2), placement.scores.flatten(2)], -1).to(gpu)
    offsets, scores = joined[..., :30].view(2, 5, 3, 5, 2), joined[..., 30:].view(2, 5, 3, 5)
    with RecordedOps() as ops:
        output, weights = run(gpu, value, shapes, placement._replace(offsets=offsets, scores=scores), False)
    assert weights is None
    assert not ops.count("clone")
    assert torch.equal(output, run(gpu, value, shapes, placement)[0])


def test_extreme_scores_and_locations(gpu):
    value, shapes, placement = problem()
    placement.scores[0, 0] += 1e4
    placement.scores[0, 1, :, 1:] = -torch.inf
    placement.offsets[0, 2] = 1e30
    placement.scores[1, 0, 0, 0] = placement.offsets[1, 1, 1, 1] = torch.nan
    assert_right(gpu, value, shapes, placement)
    assert run(gpu, value, shapes, placement)[0].isnan().sum() == 2 * 8  # those two heads only


def test_hidden_pixels_may_hold_anything(gpu):
    value, shapes, placement = problem(visible=torch.rand(2, 26) < 0.5)
    assert_right(gpu, value.masked_fill(~placement.visible[..., None, None], torch.nan), shapes, placement)


def test_empty_and_ill_fitting_arguments_are_left_to_the_separate_steps(gpu):
    value, shapes, placement = problem()
    assert run(gpu, *problem(grid=(2, 0, 3))) is None
    assert run(gpu, *problem(torch.float64)) is None
    assert run(gpu, value[:, 1:], shapes, placement) is None
    for change in (
        {"references": torch.rand(2, 5, 2, 3)},
        {"references": torch.rand(1, 5, 2, 2)},
        {"offsets": placement.offsets.half()},
        {"offsets": placement.offsets[:, :4]},
        {"points": (3, 3)},
        {"spread": torch.ones(5)},
        {"visible": torch.ones(2, 25, dtype=torch.bool)},
    ):
        assert run(gpu, value, shapes, placement._replace(**change)) is None, change
