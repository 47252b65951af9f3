import pytest
import torch
from torch.testing import assert_close

import accel_detr
from accel_detr.bench.stock import stock_deformable_attention
from accel_detr.ops import deformable_attention
from tests.support.checks import assert_same_outputs
from tests.support.deformable import assert_solved, problem
from tests.support.ops import RecordedOps
from tests.support.tiny import model_pair, stock_model


def public(value, shapes, locations, weights, points, discrete):
    return deformable_attention(value, shapes, locations, weights, points, "discrete" if discrete else "bilinear")


def per_level_arguments():
    case = problem(points=(3, 3))
    return [case.value, ((5, 4), (2, 3)), case.locations.unflatten(3, (2, 3)), case.weights.unflatten(3, (2, 3))]


def test_the_per_level_form_equals_stock_and_runs_the_kernel():
    arguments = per_level_arguments()
    with RecordedOps() as ops:
        actual = accel_detr.ops.deformable_attention(*arguments)
    assert ops.count("accel_detr::deformable_attention") == 1
    assert_close(actual, stock_deformable_attention(*arguments))


@pytest.mark.parametrize("discrete", [False, True])
def test_the_flat_form(discrete):
    case = problem(discrete=discrete)
    assert_solved(case.solve(public), case.exact())


def test_float64_passes_gradcheck():
    value, shapes, locations, weights = per_level_arguments()
    tensors = [t[:1].double().requires_grad_() for t in (value, locations, weights)]
    assert torch.autograd.gradcheck(lambda v, *rest: deformable_attention(v, shapes, *rest), tensors)


def test_torch_func():
    value, *rest = per_level_arguments()
    gradients = [
        torch.func.grad(lambda v, f=f: f(v, *rest).sum())(value)
        for f in (deformable_attention, stock_deformable_attention)
    ]
    assert_close(*gradients)


def test_other_devices_get_plain_pytorch():
    value, shapes, locations, weights = per_level_arguments()
    output = deformable_attention(value.to("meta"), shapes, locations.to("meta"), weights.to("meta"))
    assert (output.shape, output.device.type) == ((2, 7, 16), "meta")


def test_the_first_call_may_be_a_compiled_one_at_changing_sizes(monkeypatch):
    monkeypatch.setattr("accel_detr.ops._backends", {})
    torch.compiler.reset()
    compiled = torch.compile(public, fullgraph=True, backend="aot_eager")
    for shapes in ([(5, 4), (2, 3)], [(7, 6), (3, 4)], [(9, 8), (4, 5)]):
        case = problem(shapes=shapes)
        assert_solved(case.solve(compiled), case.exact())


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda value: value[:, 1:], r"must add up.*value \[2, 25, 2, 8\], shapes \[\(5, 4\), \(2, 3\)\]"),
        (0, lambda value: value[:1], r"batch size.*value \[1, 26, 2, 8\]"),
        (0, lambda value: value.flatten(2), r"must be \[B,S,H,D\]"),
        (0, lambda value: value.long(), "not torch.int64"),
        (0, lambda value: value.to("meta"), "share a device"),
        (1, torch.tensor, r"Python integers.*tolist"),
        (1, lambda shapes: shapes[:1], "for L shapes"),
        (1, lambda shapes: (5, 4), "pairs"),
        (1, lambda shapes: ((5.0, 4.0), (2, 3)), "Python integers"),
        (1, lambda shapes: ((-5, -4), (2, 3)), "negative"),
        (2, lambda locations: locations[..., :1], r"locations \[2, 7, 2, 6, 1\]"),
        (3, lambda weights: weights.transpose(3, 4), r"weights \[2, 7, 2, 3, 2\]"),
    ],
)
def test_mismatches_are_named(position, change, message):
    arguments = per_level_arguments()
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=message):
        deformable_attention(*arguments)


def test_wrong_points_and_method_are_named():
    case = problem()
    with pytest.raises(ValueError, match=r"points per level \[3, 3\]"):
        deformable_attention(case.value, case.shapes, case.locations, case.weights, [3, 3])
    with pytest.raises(ValueError, match="not 'nearest'"):
        deformable_attention(*per_level_arguments(), method="nearest")


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_auto_warns_once_and_is_right():
    with pytest.warns(accel_detr.Notice, match=r"no-such-compiler does not run; install g\+\+"):
        stock, optimized = model_pair("deformable", "auto")
    model_pair("rt-detr", "auto")  # a second notice would be an error here
    case = problem()
    with RecordedOps() as ops:
        assert_same_outputs(stock, optimized)
        assert_solved(case.solve(public), case.exact())
    assert ops.count("accel_detr::") == 0
    assert "install g++" in str(accel_detr.explain(optimized))


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_the_cpu_backend_by_name_raises_for_a_deformable_model():
    with pytest.raises(accel_detr.BackendUnavailableError, match=r"install g\+\+"):
        accel_detr.optimize(stock_model("deformable"), "cpu")
