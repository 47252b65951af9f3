import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.torch_version import TorchVersion

import accel_detr
from accel_detr.cuda.graph import CudaGraph
from accel_detr.engine.fingerprint import Fingerprint
from accel_detr.engine.graphs.cache import GraphCache
from tests.cuda.emulator import runtime
from tests.support.graph_contract import GraphContract, assert_alike, batch, replays


class TestCudaGraphs(GraphContract):
    half_precision = "fp16"  # a T4 has no bf16

    @pytest.fixture
    def backend(self, gpu):
        return "cuda"

    def test_replays_on_two_streams_wait_for_each_other(self, pair, gpu, cuda):
        plain, graphed = pair("deformable")
        calls, home, side = [batch(plain, seed) for seed in range(2)], cuda.current_stream(), cuda.Stream()
        cuda.synchronize()
        with cuda.stream(side):
            if gpu.type == "cuda":
                torch.cuda._sleep(200_000_000)
            first = graphed(**calls[0])
        second = graphed(**calls[1])
        cuda.synchronize()
        assert_alike([first, second], [plain(**inputs) for inputs in calls])
        assert gpu.type == "cuda" or (side.waited_for, home.waited_for[-1]) == ([home], side)

    def test_tf32_is_not_frozen(self, pair):
        _, graphed = pair()
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            graphed(**batch(graphed))
        finally:
            torch.set_float32_matmul_precision(before)
        assert replays(graphed) == 1

    def test_the_weights_are_checked_while_the_graph_runs(self, pair, monkeypatch):
        plain, graphed = pair()
        events, launch, holds = [], CudaGraph.__call__, Fingerprint.holds_otherwise
        monkeypatch.setattr(CudaGraph, "__call__", lambda *args: events.append("launch") or launch(*args))
        monkeypatch.setattr(Fingerprint, "holds_otherwise", lambda self: events.append("check") or holds(self))
        graphed(**batch(plain))
        assert events == ["launch", "check"]

    def test_a_graph_is_not_launched_once_a_weight_has_given_up_its_memory(self, pair, monkeypatch):
        plain, graphed = pair()
        launches, launch = [], CudaGraph.__call__
        monkeypatch.setattr(CudaGraph, "__call__", lambda *args: launches.append(1) or launch(*args))
        storage = graphed.class_labels_classifier.weight.untyped_storage()
        storage.resize_(2 * storage.nbytes())  # as sharding does; this frees what the graph reads
        assert_alike(graphed(**batch(plain)), plain(**batch(plain)))
        assert not launches

    def test_calls_that_alternate_between_settings_launch_once_each(self, pair, gpu, monkeypatch):
        plain, graphed = pair()
        launches, launch = [], CudaGraph.__call__
        monkeypatch.setattr(CudaGraph, "__call__", lambda *args: launches.append(1) or launch(*args))
        for seed in range(8):
            with torch.autocast(gpu.type, torch.float16, enabled=seed % 2 == 0):
                actual, expected = (model(**batch(plain, seed)).logits for model in (graphed, plain))
            torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 if gpu.type == "cuda" else 1e-5)
        assert (replays(graphed), len(launches)) == (1 + 7, 7)

    def test_a_stale_graph_reads_no_freed_weights(self, pair):
        plain, graphed = pair()
        (cache,) = (value for value in graphed._runtime.cache.values() if isinstance(value, GraphCache))
        addresses = {parameter.data_ptr() for parameter in graphed.parameters()}
        for parameter in (*plain.parameters(), *graphed.parameters()):
            parameter.data = parameter.data * 1.1
        (graph,) = cache._graphs.values()
        assert addresses <= {weight.data_ptr() for weight in graph.operands[0][0]}
        assert_alike(graphed(**batch(plain)), plain(**batch(plain)))

    def test_weights_are_cast_outside_the_graph(self, pair, emulator):
        _, graphed = pair(precision="fp16")
        (cache,) = (value for value in graphed._runtime.cache.values() if isinstance(value, GraphCache))
        (graph,) = cache._graphs.values()
        weights = {parameter.data_ptr() for parameter in graphed.parameters() if parameter.ndim == 2}
        casts = [step for step in graph.replay._graph._recording.steps if "_to_copy" in step.func.name()]
        assert casts
        assert not any(step.arguments[0][0].read().data_ptr() in weights for step in casts)

    @pytest.mark.slow
    @pytest.mark.exhaustive
    def test_a_compiled_model_is_captured(self, pair, gpu, monkeypatch):
        torch.compiler.reset()
        if gpu.type == "cpu":  # the stand-in cannot record Inductor's kernels
            monkeypatch.setattr(accel_detr.Backend, "compile", lambda _, f: torch.compile(f, backend="aot_eager"))
        plain, graphed = pair("deformable", compile=True)
        accel_detr.optimize(plain, "cuda")
        inputs = batch(plain, 1)
        actual, expected = (dict(model(**inputs)) for model in (graphed, plain))
        # In a line of nothing but padding, positions are sines of -3e6, which the compiler rounds differently.
        sides = [(side + stride - 1) // stride for stride in (8, 16, 32, 64) for side in inputs["pixel_mask"].shape[1:]]
        masks = [F.interpolate(inputs["pixel_mask"][None].float(), sides[i : i + 2])[0] for i in range(0, 8, 2)]
        visible = torch.cat([mask.flatten(1) for mask in masks], 1).bool()
        for outputs in (actual, expected):
            outputs["encoder_last_hidden_state"] = outputs["encoder_last_hidden_state"][visible]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        assert (accel_detr.explain(graphed).mode, replays(graphed)) == ("graphs, compiled", 2)


def test_an_error_during_a_capture_ends_it_and_restores_the_stream(gpu, cuda):
    def fails_when_recorded(inputs):
        result = [inputs[0] + 1]
        if cuda.is_current_stream_capturing():
            raise ValueError("the cause")
        return result

    before, x = cuda.current_stream(), torch.ones(3, device=gpu)
    with pytest.raises(ValueError, match="the cause"):
        CudaGraph(fails_when_recorded, [x], None)
    assert cuda.current_stream() == before
    assert not cuda.is_current_stream_capturing()
    assert CudaGraph(lambda inputs: [inputs[0] + 1], [x.clone()], None)([2 * x])[0].tolist() == [3, 3, 3]


def test_a_graph_outlives_another_models(gpu):
    """Destroying a graph frees cuBLAS's usual workspace, which products with a long inner side use."""
    if gpu.type == "cpu":
        pytest.skip("needs cuBLAS")
    operands = [torch.randn(shape, device=gpu).half() / 16 for shape in ((64, 65536), (65536, 64))]
    first, second = (CudaGraph(lambda x: [x[0] @ x[1]], [t.clone() for t in operands], None) for _ in range(2))
    del first
    torch.cuda.empty_cache()
    torch.testing.assert_close(second(operands)[0], operands[0] @ operands[1], rtol=0.02, atol=0.02)


@pytest.mark.slow  # so that it runs in another process than most tests
def test_the_gpu_is_usable_after_a_capture_that_cuda_invalidated(gpu, cuda):
    x = torch.ones(3, device=gpu)
    with pytest.raises(RuntimeError, match="captur"):
        CudaGraph(lambda inputs: [inputs[0] + 1, cuda.synchronize()], [x], None)
    assert torch.rand(3, device=gpu).max() < 1
    cuda.empty_cache()
    assert CudaGraph(lambda inputs: [inputs[0] + 1], [x.clone()], None)([x])[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("version", ["2.11.0", "2.14.1"])
def test_a_spoilt_capture_leaks_nothing_and_spares_the_other_graphs(emulator, monkeypatch, version):
    def spoilt(inputs):
        if runtime.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as other_thread:
                assert other_thread.submit(runtime.synchronize).exception()
        return [inputs[0] + 1]

    monkeypatch.setattr(runtime._Torch, "__version__", TorchVersion(version))
    monkeypatch.setattr("accel_detr.cuda.graph._failed_graphs", [])
    x = torch.ones(3)
    first = CudaGraph(lambda inputs: [inputs[0] + 1], [x.clone()], None)
    pool = first._graph.pool()
    with pytest.raises(RuntimeError, match="previous error during capture"):
        CudaGraph(spoilt, [x.clone()], first)
    gc.collect()
    assert pool.users == 1
    second = CudaGraph(lambda inputs: [inputs[0] + 2], [x.clone()], first)
    assert (first([x])[0].tolist(), second([x])[0].tolist()) == ([2] * 3, [3] * 3)
    del first, second
    gc.collect()
    assert pool.users == 0


@pytest.mark.slow
def test_spoilt_captures_give_their_memory_back(gpu):
    if gpu.type == "cpu":
        pytest.skip("needs torch's allocator")
    x, reserved = torch.ones(64 << 20, device=gpu), []
    for _ in range(3):
        with pytest.raises(RuntimeError, match="captur"):
            CudaGraph(lambda inputs: [inputs[0] + 1, torch.cuda.synchronize()], [x], None)
        gc.collect()
        torch.empty(8, pin_memory=True)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < x.nbytes
