"""The C++ kernel against the float64 reference. ci/sanitize.sh runs this file under AddressSanitizer."""

import pytest
import torch
from torch.testing import assert_close

from accel_detr.cpu import native
from accel_detr.reference.deformable import deformable_attention as reference
from tests.support.deformable import Problem, assert_solved, kernel, problem, random_problem

BOTH = pytest.mark.parametrize("function", [kernel, reference])
METHODS = pytest.mark.parametrize("discrete", [False, True])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(30))
def test_random_problems(seed, dtype):
    case = random_problem(seed)
    case.value = case.value.to(dtype)
    actual = case.solve(kernel)
    assert actual[0].dtype == actual[1].dtype == dtype
    assert_solved(actual, case.exact())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [1, 4, 64])
def test_every_half_precision_number_is_read_exactly(dtype, channels):
    value = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 1, channels)
    grid = (len(value), 1, 1, 1)
    output = kernel(value, [(1, 1)], torch.zeros(*grid, 2), torch.ones(grid), [1], True)
    assert_close(output.flatten(), value.flatten(), rtol=0, atol=0, equal_nan=True)


def test_half_precision_locations_and_weights():
    case = problem()
    case.locations, case.weights = case.locations.half(), case.weights.bfloat16()
    actual = case.solve(kernel)
    assert [t.dtype for t in actual] == [torch.float32, torch.float32, torch.float16, torch.bfloat16]
    assert_solved(actual, case.exact())


def test_non_contiguous_inputs():
    case = problem()
    exact = case.exact()
    case.value = case.value.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    case.locations = case.locations.repeat_interleave(2, -1)[..., ::2]
    case.weights = case.weights.transpose(1, 2).contiguous().transpose(1, 2)
    assert_solved(case.solve(kernel), exact)


@BOTH
@METHODS
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 0},
        {"queries": 0},
        {"heads": 0},
        {"channels": 0},
        {"points": (0, 2)},
        {"points": (0, 0)},
        {"shapes": ((0, 4), (2, 3))},
        {"shapes": ((3, 0), (0, 0))},
        {"shapes": (), "points": ()},
    ],
    ids=str,
)
def test_empty_inputs(function, discrete, sizes):
    case = problem(**sizes, discrete=discrete)
    output, *gradients = case.solve(function)
    batch, _, heads, channels = case.value.shape
    assert output.shape == (batch, case.weights.shape[1], heads * channels)
    assert output.any() == (sizes in ({"points": (0, 2)}, {"shapes": ((0, 4), (2, 3))}))
    assert_solved([output], case.exact()[:1])
    assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)


@BOTH
@METHODS
@pytest.mark.parametrize("wild", [torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9])
def test_far_locations_act_like_near_ones_off_the_map(function, discrete, wild):
    case = problem(queries=70, discrete=discrete)
    chosen = torch.rand(case.locations.shape) < 0.3
    case.locations[chosen] = 5.0 if wild > 0 else -5.0
    exact = case.exact()
    case.locations[chosen] = wild
    assert_solved(case.solve(function), exact)


@BOTH
@METHODS
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_location_spoils_its_own_head_only(function, discrete, axis):
    case = problem(discrete=discrete)
    expected = case.exact()[0].detach().float()
    case.locations[1, 3, 1, 2, axis] = expected[1, 3, 8:] = torch.nan
    output, grad_value, *_ = case.solve(function)
    assert_close(output, expected, equal_nan=True)
    assert grad_value[0].isfinite().all()
    assert grad_value[1, :, 0].isfinite().all()


def test_an_infinite_value_does_not_reach_samples_off_the_map():
    case = Problem(
        torch.full((1, 4, 1, 40), torch.inf), [(2, 2)], torch.full((1, 1, 1, 1, 2), 1.5), torch.ones(1, 1, 1, 1), [1]
    )
    assert not any(tensor.any() for tensor in case.solve(kernel))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("queries", [40, 600])
def test_results_are_the_same_bit_for_bit_on_any_number_of_threads(threads, monkeypatch, openmp, queries):
    if not openmp:
        monkeypatch.setattr(native, "_torch_fork_join", lambda: None)
    case = problem(batch=1, queries=queries, channels=32, shapes=[(9, 9), (4, 4), (2, 2)], points=[4, 8, 4])
    threads(1)
    first = case.solve(kernel)
    for count in (2, 2, 5):
        threads(count)
        assert native.threads().count == count
        assert_close(case.solve(kernel), first, rtol=0, atol=0)


@METHODS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(discrete, dtype):
    case = problem(discrete=discrete)
    kernel(*vars(case).values())
    value, locations, weights = (t.requires_grad_() for t in (case.value.to(dtype), case.locations, case.weights))
    arguments = (value, [5, 4, 2, 3], locations, weights, case.points, discrete)
    results = torch.library.opcheck(torch.ops.accel_detr.deformable_attention, arguments)
    detached = [t.detach() if torch.is_tensor(t) else t for t in arguments]
    upstream = torch.randn(2, 7, 16, dtype=dtype)
    more = torch.library.opcheck(torch.ops.accel_detr.deformable_attention_backward, (upstream, *detached))
    assert {*results.values(), *more.values()} == {"SUCCESS"}


def test_the_raw_operator_checks_its_arguments_too():
    case = problem()
    with pytest.raises(ValueError, match="must add up"):
        kernel(case.value, [(500, 4), (2, 3)], case.locations, case.weights, case.points, False)
