import pytest
import torch

import accel_detr
from accel_detr.cuda.graph import CudaGraph
from accel_detr.graphs import GraphCache
from tests.support.graph_contract import GraphContract, assert_alike, batch, replays


class TestCudaGraphs(GraphContract):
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

    def test_weights_are_cast_outside_the_graph(self, pair, emulator):
        _, graphed = pair(precision="fp16")
        (cache,) = (value for value in graphed._runtime.cache.values() if isinstance(value, GraphCache))
        (graph,) = cache._graphs.values()
        weights = {parameter.data_ptr() for parameter in graphed.parameters() if parameter.ndim == 2}
        casts = [step for step in graph.replay._graph._recording.steps if "_to_copy" in step.func.name()]
        assert casts
        assert not any(step.arguments[0][0].read().data_ptr() in weights for step in casts)

    @pytest.mark.slow
    def test_a_compiled_model_is_captured(self, pair, gpu, monkeypatch):
        torch.compiler.reset()
        if gpu.type == "cpu":  # the stand-in cannot record Inductor's kernels
            monkeypatch.setattr(accel_detr.Backend, "compile", lambda _, f: torch.compile(f, backend="aot_eager"))
        plain, graphed = pair("deformable", compile=True)
        accel_detr.optimize(plain, "cuda")
        torch.testing.assert_close(graphed(**batch(plain, 1)), plain(**batch(plain, 1)), rtol=1e-3, atol=1e-3)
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
