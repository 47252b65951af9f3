"""Recordings of plain functions, replayed on other inputs. ci/sanitize.sh runs this file under the sanitizers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from accel_detr.cpu import functional, native
from accel_detr.cpu.convolution import NativeConv
from accel_detr.cpu.graphs import memory
from accel_detr.cpu.graphs.replay import CpuGraph
from accel_detr.cpu.graphs.steps import Buffer, Step
from accel_detr.engine.graphs.capture_checks import CaptureError
from tests.support.dense import needs_dense_kernels, random_conv

pytestmark = needs_dense_kernels


def assert_same_bits(actual, expected):
    assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def replayed(function, make_inputs):
    """Record the function, hold replays on new inputs to its plain calls, and return the graph."""
    graph = CpuGraph(lambda inputs: function(*inputs), make_inputs())
    for _ in range(2):
        inputs = make_inputs()
        assert_same_bits(graph(inputs), function(*inputs))
    return graph


def with_extremes(x):
    places = torch.randint(x.numel(), (5,))
    x.view(-1)[places] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-39], dtype=x.dtype)
    return x


def _edit_a_slice(x, y):
    result = x.clone()
    result[..., ::2].add_(y[..., ::2])
    return result


#: For two tensors of one shape and type.
OPERATORS = {
    "arithmetic": lambda x, y: -(x + y) * (x - y) / y[:1],
    "addcmul": lambda x, y: torch.addcmul(x, y, y[..., :1]),
    "clamp": lambda x, y: x.clamp(-1, 0.5) + y.relu() + x.clamp_min(0.25),
    "transpose": lambda x, y: x.mT.contiguous(),
    "permute": lambda x, y: x.permute(2, 0, 3, 1).contiguous(),
    "cast": lambda x, y: x.float().bfloat16(),
    "cat": lambda x, y: torch.cat([x, y[:, :0], y], 1),
    "stack": lambda x, y: torch.stack([x, y], -1),
    "repeat": lambda x, y: x[0].repeat(2, 1, 1, 3),
    "pad": lambda x, y: F.pad(x, (1, 0, 2, 3), value=0.5),
    "fill": lambda x, y: torch.full_like(x, 3) * y + x.new_zeros(1),
    "masked_fill": lambda x, y: x.masked_fill(torch.ones(x.shape[-1], dtype=torch.bool)[None].triu(2), -torch.inf),
    "upsample": lambda x, y: F.interpolate(x, scale_factor=2.0),
    "slice": _edit_a_slice,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPERATORS)
def test_small_operators_become_kernels_that_give_torchs_bits(name, dtype):
    for seed in range(8):
        draw = random.Random(seed)
        shape = [draw.randint(1, 3), draw.randint(1, 5), draw.choice([1, 4, 37, 68]), draw.choice([1, 8, 33, 600])]
        order = draw.sample(range(4), 4)

        def make_inputs(shape=shape, order=order):
            return [with_extremes(torch.randn(shape, dtype=dtype)).permute(order) for _ in range(2)]

        graph = replayed(lambda x, y: [OPERATORS[name](x, y)], make_inputs)
        assert graph.torch_calls.keys() <= {"triu", "addcmul"}  # whether that one rounds once depends on torch's build


@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
def test_average_pooling(window):
    def pool(x):
        return [F.avg_pool2d(x.permute(0, 3, 1, 2), [window[0]] * 2, [window[1]] * 2, ceil_mode=True)]

    assert not replayed(pool, lambda: [with_extremes(torch.randn(2, 9, 12, 21))]).torch_calls


@pytest.mark.parametrize("count", [1, 4, 300])
@pytest.mark.parametrize("levels", [3, 10**6], ids=["ties", "distinct"])
def test_queries_are_selected_as_torch_selects_them(count, levels):
    def select(scores, tokens):
        best = scores.amax(-1).topk(count, dim=1)
        return [*best, tokens.gather(1, best.indices[..., None].expand(-1, -1, tokens.shape[2]))]

    def make_inputs():
        return [with_extremes((torch.randn(2, 700, 5) * levels).round()), torch.randn(2, 700, 6)]

    assert not replayed(select, make_inputs).torch_calls


def test_indices_that_may_not_fit_are_left_to_torch_which_refuses_them():
    def pick(tokens, index):
        return [tokens.gather(1, index[..., None].expand(-1, -1, 6))]

    graph = replayed(pick, lambda: [torch.randn(1, 9, 6), torch.randint(9, (1, 4))])
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph([torch.randn(1, 9, 6), torch.full((1, 4), 9)])


def network():
    """Each kind of kernel, with one of torch's operators in the middle and a step that nothing reads."""
    stem, wide, weight = NativeConv(random_conv(3, 32)), NativeConv(random_conv(32, 32)), torch.randn(16, 32)

    def run(x):
        y = functional.max_pool(stem(x), 3, 2, 1)
        y.exp()
        tokens = functional.linear(wide(y, y).sin().flatten(2).mT, weight, None, "gelu")[:, None]
        return [functional.attention(tokens, tokens, tokens, None, 0.1), y]

    return run


def image():
    return [torch.randn(2, 3, 40, 52)]


@pytest.mark.parametrize("openmp", [True, False], ids=["openmp", "own_threads"])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_kernels_and_torch_calls_take_turns(threads, monkeypatch, count, openmp):
    if not openmp:
        monkeypatch.setattr(native, "_torch_fork_join", lambda: None)
    threads(count)
    assert replayed(network(), image).torch_calls == {"sin": 1}


@pytest.mark.parametrize("openmp", [True, False], ids=["openmp", "own_threads"])
def test_several_threads_replay_at_once_and_keep_their_results(threads, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(native, "_torch_fork_join", lambda: None)
    threads(3)
    run = network()
    graph, calls = replayed(run, image), [image() for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(graph, calls))
    for inputs, result in zip(calls, results, strict=True):
        assert_same_bits(result, run(*inputs))


def test_results_never_lie_in_an_input_or_a_constant():
    constant = torch.ones(3)
    graph = replayed(lambda x: [x[1:], constant, torch.tensor([1.0, 2, 3, 4]).add_(x)], lambda: [torch.randn(4)])
    x = torch.ones(4)
    for result in graph([x]):
        result.zero_()
    assert_same_bits(graph([x]), [torch.ones(3), torch.ones(3), torch.tensor([2.0, 3, 4, 5])])


def test_an_input_may_come_in_another_layout():
    graph = replayed(lambda x: [x + x], lambda: [torch.randn(4, 6)])
    for x in (torch.randn(6, 4).T, torch.randn(5, 6)[1:], torch.randn(6).expand(4, 6)):
        assert_same_bits(graph([x]), [x + x])


def test_random_numbers_are_drawn_anew():
    graph = CpuGraph(lambda inputs: [inputs[0] + torch.rand(9)], [torch.ones(9)])
    assert not torch.equal(*(graph([torch.zeros(9)])[0] for _ in range(2)))


_COUNTER = torch.zeros(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "depend on its data"),
        (lambda x: x[x > 0], "depend on its data"),
        (lambda x: x.add_(1) * 2, "edits its inputs"),
        (lambda x: x + _COUNTER.add_(1), "outlives the call"),
        (lambda x: x.clone().resize_(9), "moves a tensor's memory"),
    ],
)
def test_what_cannot_be_replayed_is_refused(function, reason):
    with pytest.raises(CaptureError, match=reason):
        CpuGraph(lambda inputs: [function(*inputs)], [torch.randn(4)])


@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_a_place_only_if_their_lives_do_not_meet(seed):
    draw = random.Random(seed)
    buffers = [Buffer(draw.choice([1, 64, 1000, 4096])) for _ in range(60)]
    steps = [
        Step(name="", reads=draw.choices(buffers[max(0, i - 5) : i + 1], k=2), writes=[buffers[i]]) for i in range(60)
    ]
    offsets, size = memory.plan_arena(steps, outside=())
    ends = {buffer: index for index, step in enumerate(steps) for buffer in (*step.reads, *step.writes)}
    for index in range(60):
        alive = sorted((offsets[b], offsets[b] + b.size) for b in buffers[: index + 1] if ends[b] >= index)
        assert all(first[1] <= second[0] for first, second in zip(alive, [*alive[1:], (size, size)], strict=True))
    assert not any(offset % 64 for offset in offsets.values())
    assert size < sum(buffer.size for buffer in buffers) / 2
