"""The CUDA kernels against the float64 reference. ci/sanitize.sh and ci/cuda.sh also run this under sanitizers."""

import functools
import itertools
import mmap

import pytest
import torch
from torch.testing import assert_close

import accel_detr
from accel_detr.common import torch_ops
from accel_detr.cuda import CudaBackend, deformable
from accel_detr.reference.deformable import deformable_attention as reference
from tests.cuda.emulator import runtime
from tests.support.deformable import Problem, assert_solved, problem, random_problem
from tests.support.ops import RecordedOps

ROUTES = ("atomic", "sorted")
TYPES = pytest.mark.parametrize("dtype", list(deformable.VALUE_TYPES), ids=str)
METHODS = pytest.mark.parametrize("discrete", [False, True])


def on(device, function=torch_ops.deformable_attention):
    def run(value, shapes, locations, weights, points, discrete):
        return function(value.to(device), shapes, locations.to(device), weights.to(device), points, discrete).cpu()

    return run


@pytest.fixture
def every_route(gpu, monkeypatch):
    """Solves a problem once for each way of summing the value's gradient."""

    def solve(case):
        for route in ROUTES:
            monkeypatch.setattr(deformable.Launcher, "best_route", lambda _, route=route: route)
            yield case.solve(on(gpu))

    return solve


@TYPES
@pytest.mark.parametrize("channels", [3, 8, 16, 32, 72])
def test_every_variant(every_route, dtype, channels):
    case = problem(queries=5, heads=3, channels=channels, points=(7, 12))
    case.value = case.value.to(dtype)
    for actual in every_route(case):
        assert actual[0].dtype == actual[1].dtype == dtype
        assert_solved(actual, case.exact())


@pytest.mark.parametrize("seed", range(18))
def test_random_problems(every_route, seed, monkeypatch):
    case = random_problem(seed)
    case.value = case.value.to(list(deformable.VALUE_TYPES)[seed % 3])
    case.locations, case.weights = case.locations[:, :9], case.weights[:, :9]
    monkeypatch.setattr(deformable, "_THREADS_THAT_FILL_A_GPU", 2 ** (seed % 13))  # so that slices vary too
    deformable._forward_problem.cache_clear()
    for actual in every_route(case):
        assert_solved(actual, case.exact())


@pytest.mark.usefixtures("emulator", "nothing_loaded")
def test_scalar_atomics_before_sm_90(every_route, monkeypatch):
    monkeypatch.setattr(runtime.cuda, "get_device_capability", lambda _: (7, 5))
    case = problem(channels=32)
    assert_solved(next(every_route(case)), case.exact())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_number_is_read_and_rounded_as_torch_does(gpu, dtype):
    value = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 1, 1024)
    grid = (len(value), 1, 1, 1)
    for weight in (1.0, 1.5, 0.7):
        output = on(gpu)(value, [(1, 1)], torch.zeros(*grid, 2), torch.full(grid, weight), [1], True)
        assert_close(output.flatten(), (value.float() * weight).to(dtype).flatten(), rtol=0, atol=0, equal_nan=True)


def test_strided_misaligned_and_half_precision_inputs(gpu):
    def awkward(value, shapes, locations, weights, *rest):
        value = torch.cat([value.new_zeros(1), value.flatten()])[1:].view(value.shape)
        assert value.data_ptr() % 16
        weights = weights.transpose(1, 2).contiguous().transpose(1, 2)
        return torch_ops.deformable_attention(
            value, shapes, locations.repeat_interleave(2, -1)[..., ::2], weights, *rest
        )

    case = problem()
    case.locations, case.weights = case.locations.half(), case.weights.bfloat16()
    assert_solved(case.solve(on(gpu, awkward)), case.exact())


@METHODS
def test_empty_inputs(every_route, discrete):
    for sizes in (
        *({name: 0} for name in ("batch", "queries", "heads", "channels")),
        *({"points": points} for points in ((0, 2), (0, 0))),
        *({"shapes": shapes} for shapes in (((0, 4), (2, 3)), ((3, 0), (0, 0)))),
        {"shapes": (), "points": ()},
    ):
        case = problem(**sizes, discrete=discrete)
        exact = case.exact()
        for actual in every_route(case):
            assert_solved(actual[:1], exact[:1])
            assert_close(actual[1], torch.zeros_like(case.value) if exact[1] is None else exact[1].float())


@METHODS
def test_far_locations_act_like_near_ones_off_the_map(every_route, discrete):
    case = problem(queries=20, discrete=discrete)
    wild = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9])
    chosen = torch.rand(case.locations.shape) < 0.3
    wild = wild[torch.randint(len(wild), (int(chosen.sum()),))]
    case.locations[chosen] = 5 * wild.sign()
    exact = case.exact()
    case.locations[chosen] = wild
    for actual in every_route(case):
        assert_solved(actual, exact)


@pytest.mark.parametrize(("discrete", "axis"), list(itertools.product([False, True], [0, 1])))
def test_a_nan_location_spoils_its_own_head_only(every_route, discrete, axis):
    case = problem(discrete=discrete)
    expected = case.exact()[0].detach().float()
    case.locations[1, 3, 1, 2, axis] = expected[1, 3, 8:] = torch.nan
    for output, grad_value, *_ in every_route(case):
        assert_close(output, expected, equal_nan=True)
        assert grad_value.isfinite().all()


def test_an_infinite_value_does_not_reach_samples_off_the_map(every_route):
    value, locations = torch.full((1, 4, 1, 8), torch.inf), torch.full((1, 1, 1, 1, 2), 1.5)
    for results in every_route(Problem(value, [(2, 2)], locations, torch.ones(1, 1, 1, 1), [1])):
        assert not any(tensor.any() for tensor in results)


def test_queries_without_a_gradient_add_nothing(gpu):
    case = problem(queries=6, channels=72)
    value, locations, weights = (t.double().requires_grad_() for t in (case.value, case.locations, case.weights))
    output = reference(value, case.shapes, locations, weights, case.points, False)
    upstream = torch.zeros(output.shape)
    upstream[:, 0], upstream[:, 1, -1] = 1, -1  # one query has a gradient in its very last channel only
    exact = torch.autograd.grad(output, (value, locations, weights), upstream.double())
    inputs = case.value.to(gpu), [5, 4, 2, 3], case.locations.to(gpu), case.weights.to(gpu), case.points, False
    launcher = deformable.bind(*inputs)
    for route in ROUTES:
        assert_close([t.cpu().double() for t in launcher.backward(upstream.to(gpu), route)], exact, rtol=0, atol=1e-4)

    slots, launch = [], launcher._launch
    launcher._launch = lambda kernel, *args, **options: (
        slots.append(args[2]["first_links"]),
        launch(kernel, *args, **options),
    )
    launcher.backward(torch.zeros_like(upstream, device=gpu), "sorted")
    assert (slots[-1] == -1).all()


@pytest.mark.parametrize("batch", [1, 65, 97])
def test_any_batch_size(gpu, batch):
    case = problem(batch=batch, queries=1, heads=1)
    assert_solved(case.solve(on(gpu)), case.exact())


def test_the_route_is_atomic_unless_determinism_is_asked_for(gpu, request):
    def route(queries):
        case = problem(queries=queries)
        return deformable.bind(
            case.value.to(gpu), [5, 4, 2, 3], case.locations.to(gpu), case.weights.to(gpu), [3, 2], False
        ).best_route()

    assert route(2) == route(50) == "atomic"
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)
    assert route(2) == route(50) == "sorted"
    case = problem(queries=2000 if gpu.type == "cuda" else 60, channels=32)
    first = case.solve(on(gpu))
    for _ in range(3):
        assert_close(case.solve(on(gpu)), first, rtol=0, atol=0)


def untouched_zeros(shape, dtype, device):
    if device.type == "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize), dtype=dtype).view(shape)


@pytest.mark.slow
def test_offsets_past_two_to_the_31(gpu):
    if gpu.type == "cuda" and torch.cuda.mem_get_info(gpu)[0] < 16e9:
        pytest.skip("needs 16 GB")
    side, case = 1500, problem(batch=2, queries=3, heads=8, channels=64, shapes=[(2, 2)], points=[2])
    case.value = case.value.half()
    value = untouched_zeros((2, side * side + 4, 8, 64), torch.float16, gpu)
    assert value.numel() > 2**31
    value[:, -4:] = case.value
    launcher = deformable.bind(value, [side, side, 2, 2], case.locations.to(gpu), case.weights.to(gpu), [0, 2], False)
    expected = case.exact()
    upstream = torch.randn(2, 3, 512, generator=torch.Generator().manual_seed(0)).bfloat16().to(gpu, torch.float16)
    gradients = {"grad_locations": case.locations, "grad_weights": case.weights}
    gradients = {name: torch.empty_like(tensor, device=gpu) for name, tensor in gradients.items()}
    sums = untouched_zeros(value.shape, torch.float32, gpu)
    launcher._over_rows("backward_atomic", slice(None), upstream=upstream, sums=sums, **gradients)
    assert_solved([t.cpu() for t in (launcher.forward(), sums[:, -4:], *gradients.values())], expected)


@pytest.mark.parametrize(
    ("levels", "dtype", "calls"), [(32, torch.float32, 2), (33, torch.float32, 0), (2, torch.float64, 0)]
)
def test_what_the_kernel_cannot_take_runs_in_pytorch(gpu, levels, dtype, calls):
    case = problem(queries=2, shapes=[(2, 3)] * levels, points=[1] * levels)
    case.value = case.value.to(dtype)
    with RecordedOps() as ops:
        actual = case.solve(on(gpu, CudaBackend().deformable_attention))
    assert ops.count("accel_detr::") == calls
    assert_solved(actual, case.exact())


def test_the_public_operator_under_autocast_and_inference_mode(gpu, nothing_loaded):
    case = problem()
    value, locations, weights = (t.to(gpu) for t in (case.value, case.locations, case.weights))
    with torch.inference_mode(), torch.autocast(gpu.type), RecordedOps() as ops:
        output = accel_detr.ops.deformable_attention(value, case.shapes, locations, weights, case.points)
    assert ops.count("accel_detr::") == 1
    assert_close(output.cpu(), reference(*vars(case).values()))


@METHODS
def test_opcheck(gpu, discrete):
    case = problem(discrete=discrete)
    value, locations, weights = (t.to(gpu).requires_grad_() for t in (case.value, case.locations, case.weights))
    arguments = (value, [5, 4, 2, 3], locations, weights, case.points, discrete)
    assert set(torch.library.opcheck(torch.ops.accel_detr.deformable_attention, arguments).values()) == {"SUCCESS"}
