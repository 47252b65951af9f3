"""What `explain` says about host traffic and compilation is what happens."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import accel_detr
from accel_detr.models.families import FAMILIES
from tests.support import tiny
from tests.support.checks import assert_same_gradients, assert_same_outputs
from tests.support.host import host_traffic
from tests.support.ops import RecordedOps
from tests.support.tiny import cases, model_pair, padded_batch, stock_model

PROMISED = ("detr", "deformable-two-stage", "rt-detr", "grounding-dino")
ONE_OF_EACH = {model_type: name for name, (model_type, *_) in reversed(tiny.CASES.items())}.values()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def lacks(model):
    return FAMILIES[model.config.model_type].unmet_guarantees


@torch.no_grad()
def traffic(model, **options):
    inputs = padded_batch(model) | options
    model(**inputs)
    with host_traffic() as found:
        model(**inputs)
    return found


def test_the_main_families_promise_everything():
    line = ("detr", "table-transformer", "conditional_detr", "dab-detr", "deformable_detr", "rt_detr", "rt_detr_v2")
    assert not any(FAMILIES[name].unmet_guarantees for name in (*line, "d_fine", "grounding-dino", "mm-grounding-dino"))


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        (lambda x: x.sum().item(), 0),
        (lambda x: bool(x.all()), 0),
        (lambda x: x.tolist() and x + 1, 0),
        (lambda x: x[x > 0], 0),
        (lambda x: x.nonzero(), 0),
        (lambda x: x.equal(x), 0),
        (lambda x: x + torch.tensor([1.0, 2.0]), 1),
        (lambda x: x + torch.as_tensor([1, 2]), 1),
        (lambda x: x[[1, 0]], 1),
        (lambda x: x + torch.tensor(1.0, device=x.device), 1),
    ],
)
def test_the_recorder_sees_traffic(action, kind):
    x = torch.ones(2)
    with host_traffic() as found:
        action(x)
    assert found[kind]


@cases("deformable", "d-fine", "grounding-dino")
def test_stock_has_traffic(case):
    assert any(traffic(stock_model(case)))


@cases(*tiny.CASES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_host_traffic(case, backend):
    _, model = model_pair(case, backend)
    reads, uploads = traffic(model)
    assert bool(reads) == ("no_reads" in lacks(model)), reads
    assert bool(uploads) == ("no_uploads" in lacks(model)), uploads


@cases("deformable-two-stage", "rt-detr", "d-fine", "grounding-dino")
def test_tuples_and_models_without_heads_have_no_traffic_either(case):
    assert traffic(model_pair(case)[1], return_dict=False) == ([], [])
    bare = accel_detr.optimize(stock_model(case).model)
    assert traffic(bare) == ([], [])
    assert_same_outputs(stock_model(case).model, copy.deepcopy(bare))


@cases()
def test_nothing_comes_from_the_host_on_another_device(case):
    """Meta tensors hold no values, so any read raises, and a constant made on the CPU stands out."""
    model = stock_model(case)
    if {"no_reads", "no_uploads"} & set(lacks(model)):
        pytest.skip("not promised")
    inputs = {name: tensor.to("meta") for name, tensor in padded_batch(model).items()}
    accel_detr.optimize(model.to("meta"))
    with torch.no_grad():
        model(**inputs)
        with RecordedOps() as ops:
            model(**inputs)
    assert ops.calls
    for func, args, _ in ops.calls:
        takes_scalars = torch.Tag.pointwise in func.tags or func.name() in ("aten::lift_fresh", "aten::detach")
        tensors = [t for t in tree_leaves(args) if torch.is_tensor(t) and not (takes_scalars and t.ndim == 0)]
        assert all(t.is_meta for t in tensors), func


def compiled_whole(model):
    """The model under fullgraph=True, and the operators in each graph that it made."""
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    return torch.compile(model, fullgraph=True, backend=backend), graphs


def shallow_pair(case, *args, **options):
    """Tracing takes time in proportion to the depth, and one layer of each kind shows as much as two."""
    stock = tiny.stock_model(case, shallow=True)
    return stock, accel_detr.optimize(tiny.stock_model(case, shallow=True), *args, **options)


@cases("detr", "deformable-two-stage", "rt-detr", exhaustive=[*PROMISED, *ONE_OF_EACH])
def test_compiles_whole(case):
    stock, optimized = shallow_pair(case, "cpu")
    compiled, graphs = compiled_whole(optimized)
    inputs = padded_batch(stock)
    if "one_graph" in lacks(optimized):
        with torch.no_grad(), pytest.raises(RuntimeError, check=lambda error: "torch" in type(error).__module__):
            compiled(**inputs)
        return
    with torch.no_grad():
        expected, actual = optimized(**inputs), compiled(**inputs)
    assert len(graphs) == 1
    assert_same_outputs(lambda: expected, lambda: actual, {})


@pytest.mark.slow
@cases("deformable-two-stage", exhaustive=PROMISED)
@pytest.mark.parametrize(
    ("precision", "kernel"), [("fp16", False), pytest.param("bf16", True, marks=pytest.mark.exhaustive)]
)
@pytest.mark.usefixtures("half_hardware")
@pytest.mark.filterwarnings("ignore::accel_detr.errors.Notice")
def test_compiles_whole_in_half_precision_and_without_the_kernel(case, precision, kernel, request):
    if not kernel:
        request.getfixturevalue("no_compiler")
    stock, optimized = shallow_pair(case, "auto", precision=precision)
    compiled, graphs = compiled_whole(optimized)
    inputs = padded_batch(stock)
    with torch.no_grad():
        expected, actual = stock(**inputs), compiled(**inputs)
    (graph,) = graphs
    assert any("accel_detr.deformable_attention" in op for op in graph) == (kernel and case != "detr")
    assert actual.pred_boxes.dtype == torch.float32
    # In half precision a two-stage model selects other queries, so only what comes before that is comparable.
    name = "enc_outputs_class" if case != "detr" else "logits"
    finite = expected[name].isfinite()
    error = (actual[name] - expected[name])[finite].norm() / expected[name][finite].norm()
    assert error < {"bf16": 0.1, "fp16": 0.02}[precision]


@pytest.mark.exhaustive
def test_compile_with_inductor_follows_new_weights():
    stock, optimized = shallow_pair("deformable", compile=True)
    torch._dynamo.utils.counters.clear()
    assert_same_outputs(stock, optimized)
    for model in (stock, optimized):
        model.load_state_dict(stock_model("deformable", seed=1, shallow=True).state_dict())
    assert_same_outputs(stock, optimized)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert accel_detr.explain(optimized).mode == "compiled"


@pytest.mark.exhaustive
def test_compiled_gradients_and_a_second_size(monkeypatch):
    monkeypatch.setattr(accel_detr.Backend, "compile", lambda _, forward: torch.compile(forward, backend="aot_eager"))
    stock, optimized = shallow_pair("deformable", compile=True)
    for model in (stock, optimized):
        model.train()(**padded_batch(stock), labels=tiny.random_labels()).loss.backward()
        model.eval()
    assert_same_gradients(stock, optimized)
    assert_same_outputs(stock, optimized, padded_batch(stock, 160, 192))
    assert accel_detr.explain(optimized).mode == "compiled"


def test_a_failing_compiler_gives_one_notice_and_the_right_result(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(accel_detr.Backend, "compile", lambda _, forward: torch.compile(forward, backend=broken))
    stock, optimized = shallow_pair("detr", compile=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="input channels"):
        optimized(torch.randn(1, 2, 64, 64))
    with pytest.warns(accel_detr.Notice, match="torch.compile failed"):
        assert_same_outputs(stock, optimized)
    assert_same_outputs(stock, optimized)
    assert accel_detr.explain(optimized).mode == "eager"
