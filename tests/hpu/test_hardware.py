"""DETR-R50 on a real Gaudi: GAUDI2_CI=1 pytest, with RUN_SLOW=1 for the long tests.

The first test runs the others in a process that sees the card. Any other process rehearses them with a tiny model on
the stand-in.
"""

import copy
import importlib
import subprocess
import sys
import time

import pytest
import torch

import accel_detr
from accel_detr import registry
from accel_detr.bench.synthetic import random_inputs
from accel_detr.checkpoints.loading import load_model, load_processor
from accel_detr.hpu import bridge
from benchmarks.gaudi import threshold_ms
from tests.hpu import hardware
from tests.support.checks import assert_same_gradients
from tests.support.deformable import problem
from tests.support.shapes import distance, save_model, weights, write_dataset
from tests.support.tiny import padded_batch, random_labels, stock_model

MODEL = "facebook/detr-resnet-50"


class Setup:
    """The stock model on the CPU is the oracle."""

    def __init__(self, real):
        self.real = real
        self.stock = load_model(MODEL) if real else stock_model(shallow=True)

    def optimized(self, **options):
        return accel_detr.optimize(copy.deepcopy(self.stock), "hpu", **options)

    def inputs(self, hidden_columns=0):
        if self.real:
            photo = pytest.importorskip("skimage.data").coffee()
            inputs = dict(load_processor(MODEL)(photo, return_tensors="pt"))
        else:
            inputs = padded_batch(self.stock)
        inputs["pixel_mask"][..., inputs["pixel_mask"].shape[-1] - hidden_columns :] = 0
        return inputs

    def labels(self, count):
        return random_labels((count,) if self.real else (count, 1))

    @torch.no_grad()
    def check(self, outputs, inputs, tolerance):
        expected = self.stock(**inputs)
        scores = expected.logits.softmax(-1)[..., :-1].amax(-1)
        confident = scores >= min(0.9, scores.max())
        assert (outputs.pred_boxes.cpu() - expected.pred_boxes)[confident].abs().max() < tolerance
        assert (outputs.logits.cpu().softmax(-1) - expected.logits.softmax(-1))[confident].abs().max() < 5 * tolerance

    def only_if_slow(self):
        if self.real and not hardware.is_set("RUN_SLOW"):
            pytest.skip("RUN_SLOW=1 selects it")


def test_on_the_card():
    if reason := hardware.why_skipped() or (hardware.ON_THE_CARD and "this is its process"):
        pytest.skip(f"Gaudi hardware: {reason}")
    environment = hardware.with_the_bridge() | {"ACCEL_DETR_TEST_ON_THE_CARD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not test_on_the_card"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    if " passed" not in result.stdout:
        pytest.skip(next(line for line in result.stdout.splitlines() if line.startswith("SKIPPED")))


@pytest.fixture
def gaudi(request):
    if not hardware.ON_THE_CARD:
        request.getfixturevalue("standin")()
    elif reason := bridge.problem():
        pytest.skip(f"Gaudi hardware: {reason}")
    return Setup(real=not hasattr(sys.modules["habana_frameworks"], "lazy_by_environment"))


def counted(name, work):
    metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
    with metrics.metric_localcontext(name) as metric:
        work()
        bridge.get().hpu.synchronize()
    return dict(metric.stats())


@torch.no_grad()
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 2e-2)])
def test_inference(gaudi, precision, tolerance):
    model, inputs = gaudi.optimized(precision=precision), gaudi.inputs()
    assert accel_detr.explain(model).precision == precision
    gaudi.check(model(**inputs), inputs, tolerance)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*torch.compile is used instead")
def test_graphs_or_compilation_with_changing_masks(gaudi):
    if not bridge.get().is_lazy:
        gaudi.only_if_slow()
    model = gaudi.optimized(graphs=True, precision="bf16")
    calls = [gaudi.inputs(columns) for columns in (0, 0, 32, 64)]
    for inputs, outputs in zip(calls, [model(**inputs) for inputs in calls], strict=True):
        gaudi.check(outputs, inputs, 2e-2)
    report = accel_detr.explain(model)
    assert (report.mode, report.replays) == (("graphs", 3) if bridge.get().is_lazy else ("compiled", 0))


@torch.no_grad()
def test_latency_is_within_optimum_habanas_limit(gaudi):
    if not bridge.get().is_lazy:
        pytest.skip("the limit is for HPU graphs, which need lazy mode")
    model, seconds = gaudi.optimized(graphs=True, precision="bf16"), []
    inputs = random_inputs(model.config, 1, *((800, 1066) if gaudi.real else (64, 64)))
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    for _ in range(3 + 10):
        start = time.perf_counter()
        model(**inputs)
        bridge.get().hpu.synchronize()
        seconds.append(time.perf_counter() - start)
    assert accel_detr.explain(model).replays == 12
    if gaudi.real:
        assert 1000 * sum(seconds[3:]) / 10 <= 1.05 * threshold_ms()


def test_the_train_job(gaudi, tmp_path):
    gaudi.only_if_slow()
    model, data = save_model(tmp_path / "model"), write_dataset(tmp_path / "data", train=4)
    accel_detr.train(model, data, tmp_path / "run", backend="hpu", epochs=1, batch_size=2, progress=False)
    before, after = ({k: v for k, v in weights(f).items() if "class" not in k} for f in (model, tmp_path / "run/last"))
    assert 0 < distance(before, after) < 1


def test_a_training_step(gaudi):
    gaudi.only_if_slow()
    model = gaudi.optimized()
    losses = [m(**gaudi.inputs(), labels=gaudi.labels(3)).loss for m in (gaudi.stock, model)]  # eval: no dropout
    for loss in losses:
        loss.backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=5e-3)
    for parameter in (on_cpu := copy.deepcopy(gaudi.stock)).parameters():
        parameter.grad = None
    for twin, parameter in zip(on_cpu.parameters(), model.parameters(), strict=True):
        twin.grad = None if parameter.grad is None else parameter.grad.cpu()
    assert_same_gradients(gaudi.stock, on_cpu, tolerance=0.05)


def test_deformable_attention_and_its_gradients(gaudi):
    """Fewer samples than pixels, with repeats, as in a decoder."""
    backend = registry.select("hpu", torch.device("cpu")).backend
    device, results = backend.device_for(torch.device("cpu")), []
    case = problem(queries=100, heads=8, channels=32, shapes=[(40, 40), (5, 5)], points=[4, 4])

    def on_the_device(value, shapes, locations, weights, *rest):
        return backend.deformable_attention(
            value.to(device), shapes, locations.to(device), weights.to(device), *rest
        ).cpu()

    fallbacks = counted("cpu_fallback", lambda: results.extend(case.solve(on_the_device)))
    torch.testing.assert_close(results, [tensor.float() for tensor in case.exact()], rtol=1e-3, atol=1e-2)
    assert fallbacks["TotalNumber"] == 0 or not gaudi.real, fallbacks  # the stand-in also sees the test's own operators


@pytest.mark.parametrize("training", [False, True])
def test_no_fallback_and_no_compilation_after_warm_up(gaudi, training):
    if training:
        gaudi.only_if_slow()
    model = gaudi.optimized(precision="bf16").train(training)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def run(*variations):
        for inputs, labels in variations:
            with torch.set_grad_enabled(training):
                outputs = model(**inputs, labels=labels if training else None)
            if training:
                outputs.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            outputs.logits.cpu()

    warm_up, later = (
        [(gaudi.inputs(8 * count), accel_detr.pad_targets(gaudi.labels(count))) for count in counts]
        for counts in ((1, 1, 1), (5, 0))
    )
    assert counted("graph_compilation", lambda: run(*warm_up))["TotalNumber"] > 0 or gaudi.real  # it may be cached
    assert counted("graph_compilation", lambda: run(*later))["TotalNumber"] == 0
    fallbacks = counted("cpu_fallback", lambda: run(*later))
    assert fallbacks["TotalNumber"] == 0, fallbacks
