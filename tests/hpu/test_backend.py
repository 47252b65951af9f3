"""The real backend code against the stand-in bridge."""

import copy
import gc
import pickle

import pytest
import torch

import accel_detr
from accel_detr import registry
from accel_detr.hpu import bridge
from accel_detr.hpu.graph import HpuGraph
from accel_detr.reference import deformable as reference
from tests.hpu.conftest import BEHAVIOURS
from tests.support.checks import assert_same_outputs
from tests.support.deformable import assert_solved, problem, random_problem
from tests.support.graph_contract import GraphContract
from tests.support.ops import RecordedOps
from tests.support.tiny import model_pair, padded_batch, random_labels, stock_model

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("release", "mode", "lazy"),
    [("1.19", None, True), ("1.22", None, False), ("1.19", "0", False), ("1.22", "1", True)],
)
def test_the_bridge_says_which_mode_it_is_in(standin, monkeypatch, release, mode, lazy):
    standin(release=release, mode=mode)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0" if lazy else "1")  # too late to matter
    backend = registry.select("auto", CPU).backend
    assert (backend.name, list(backend.unsupported_options())) == ("hpu", ["compile" if lazy else "graphs"])


def test_without_a_device_auto_moves_on_and_the_name_raises(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_DEVICE", "none")
    standin()
    assert "not hpu: the bridge finds no Gaudi" in registry.select("auto", CPU).reason
    with pytest.raises(accel_detr.BackendUnavailableError, match="hl-smi"):
        registry.select("hpu", CPU)


def test_the_first_gaudi_has_no_fp16(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_DEVICE", "GAUDI")
    standin()
    with pytest.warns(accel_detr.Notice, match="no fp16 hardware"):
        accel_detr.optimize(stock_model(), precision="fp16")


def test_the_first_gaudi_has_no_fused_attention(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_DEVICE", "GAUDI")
    standin()
    assert_same_outputs(*model_pair(backend="hpu"))


def test_the_standin_fails_as_the_bridge_does_in_old_eager(standin):
    with pytest.raises(AttributeError, match="wrap_in_hpu_graph"):
        standin("old eager").hpu.wrap_in_hpu_graph  # noqa: B018


def test_the_standin_fails_as_the_bridge_does_in_new_eager(standin):
    wrapped = standin("new eager").hpu.wrap_in_hpu_graph(torch.nn.ReLU())
    with pytest.raises(RuntimeError, match="only in lazy mode"):
        wrapped(torch.ones(1))


def test_the_standins_graphs_reuse_buffers_and_its_autocast_lowers_products(standin):
    wrapped = standin().hpu.wrap_in_hpu_graph(torch.nn.ReLU())
    given = torch.ones(1)
    first = wrapped(given)
    assert wrapped(torch.full((1,), 2.0)) is first
    assert first == given == 2
    with torch.autocast("cpu"):
        assert (given * 3).dtype == torch.bfloat16


@pytest.mark.parametrize("behaviour", ["old eager", "new eager"])
def test_in_eager_mode_graphs_become_compilation(standin, behaviour):
    compiled_graphs = standin(behaviour).core.compiled_graphs
    stock = stock_model(shallow=True)
    with pytest.warns(accel_detr.Notice, match="eager mode.*torch.compile is used instead") as notices:
        optimized = accel_detr.optimize(copy.deepcopy(stock), graphs=True)
    assert len(notices) == 1
    with torch.no_grad():  # directly, since torch 2.7 cannot compile the mode in which outputs are compared elsewhere
        actual, expected = (model(**padded_batch(stock)).logits for model in (optimized, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert (accel_detr.explain(optimized).mode, len(compiled_graphs)) == ("compiled", 1)


def test_a_detector_compiles_in_eager_mode_unless_graphs_are_refused(standin, checkpoint):
    standin("new eager")
    detectors = (accel_detr.Detector.from_pretrained(checkpoint, graphs=graphs) for graphs in (None, False))
    assert [accel_detr.explain(detector.model).mode for detector in detectors] == ["compiled", "eager"]


@pytest.mark.exhaustive
def test_a_deformable_model_compiles_whole_in_bf16_and_trains(standin):
    compiled_graphs = standin("new eager").core.compiled_graphs
    plain = accel_detr.optimize(stock_model("deformable", shallow=True), precision="bf16")
    compiled = accel_detr.optimize(copy.deepcopy(plain), precision="bf16", compile=True)
    for model in (plain, compiled):
        model(**padded_batch(model)).pred_boxes.sum().backward()
    assert len(compiled_graphs) == 1
    torch.testing.assert_close(*(m.model.level_embed.grad for m in (compiled, plain)))


def test_in_lazy_mode_compilation_is_declined(standin):
    standin()
    with pytest.warns(accel_detr.Notice, match="compile is off.*PT_HPU_LAZY_MODE=0"):
        assert_same_outputs(*model_pair(backend="hpu", compile=True))


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_copies_keep_working_and_convolutions_are_folded(standin, behaviour):
    standin(behaviour)
    stock = stock_model()
    optimized = accel_detr.optimize(stock_model().to(CPU))  # in lazy mode, `to` changes the parameters' class
    for model in (copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))):
        assert_same_outputs(stock, model)
        census = accel_detr.explain(model).convolutions
        assert census.prepared == census.fused > 10


def test_steps_are_marked_around_inference_and_around_the_optimizer(standin):
    events, listeners = [], standin().core.listeners
    model = accel_detr.optimize(stock_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.model.register_forward_hook(lambda *_: events.append("forward"))
    weight = model.class_labels_classifier.weight
    weight.register_hook(lambda _: events.append("backward"))
    before = weight.detach().clone()
    listeners.append(lambda: events.append("mark" if weight.equal(before) else "mark new weights"))

    with torch.no_grad():
        model(**padded_batch(model))
    assert events == ["mark", "forward", "mark"]
    events.clear()
    model.train()(**padded_batch(model), labels=random_labels()).loss.backward()
    optimizer.step()
    assert events == ["mark", "forward", "backward", "mark", "mark new weights"]

    accel_detr.restore(model)
    gc.collect()
    events.clear()
    optimizer.step()
    assert not events


class TestHpuGraphs(GraphContract):
    @pytest.fixture
    def backend(self, standin):
        standin()
        return "hpu"


def test_an_error_inside_a_capture_does_not_leave_the_bridge_capturing(standin):
    native = standin()._hpu_C

    def fails_when_recorded(inputs):
        if native.capturing:
            raise ValueError("the cause")
        return inputs

    with pytest.raises(ValueError, match="the cause"):
        HpuGraph(fails_when_recorded, [torch.ones(2)])
    graph = HpuGraph(lambda inputs: [inputs[0] + 1], [torch.ones(2)])
    assert graph([torch.arange(4.0)[::2]])[0].tolist() == [1, 3]  # a view replays too


@pytest.mark.parametrize("seed", range(20))
def test_the_gathered_gradient_of_deformable_attention(standin, seed):
    standin()
    case = random_problem(seed)
    case.locations[torch.rand(case.locations.shape) < 0.05] = [torch.inf, -3e38][seed % 2]
    with RecordedOps() as ops:
        actual = case.solve(registry.select("hpu", CPU).backend.deformable_attention)
    assert_solved(actual, case.exact())
    assert not ops.count("grid_sampler_2d_backward")


def test_a_bridge_with_a_native_gradient_gets_to_use_it(standin):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("grid_sampler_2d_backward", lambda *_: None, "HPU")
        standin()
    assert bridge.get().differentiates_grid_sample
    case = random_problem(0)
    case.discrete = False
    with RecordedOps() as ops:
        case.solve(registry.select("hpu", CPU).backend.deformable_attention)
    assert ops.count("grid_sampler_2d_backward") == len(case.shapes)


@pytest.mark.parametrize("channels", [0, 4])
def test_the_gathered_gradient_under_torchs_transforms(standin, channels):
    standin()
    case, results = problem(batch=1, queries=2, channels=channels), []
    for attend in (registry.select("hpu", CPU).backend.deformable_attention, reference.deformable_attention):

        def function(value, locations, attend=attend):
            return attend(value, case.shapes, locations, case.weights, case.points, False)

        inputs = case.value, case.locations
        gradients = torch.func.grad(lambda *x, f=function: f(*x).square().sum(), (0, 1))(*inputs)
        jacobians = torch.autograd.functional.jacobian(function, inputs, vectorize=True) if channels else ()
        results.append([*gradients, *jacobians, *case.solve(attend)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
