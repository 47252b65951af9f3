"""The ways to run a detector on a CPU, each at its best settings for one precision."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import accel_detr
from accel_detr.bench.evidence import OperatorCounts
from benchmarks import architectures, coco

# No runtime is to report on its use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Run = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Case:
    model: str  # a checkpoint; or for random weights, a family or one of `architectures`
    batch: int
    size: tuple[int, int]
    any_size: bool
    threads: int
    folder: Path  # for exported models
    coco: Path | None = None  # with train2017/ to calibrate on, and val2017/ and annotations/ to score

    @property
    def is_pretrained(self) -> bool:
        return "/" in self.model

    def load(self) -> nn.Module:
        from accel_detr.checkpoints import loading  # here, so that the exporters' memory is free of transformers

        if self.is_pretrained:
            return _LogitsAndBoxes(loading.load_model(self.model)).eval()
        return _LogitsAndBoxes(architectures.random_model(self.model)).eval()

    def example(self) -> Tensor:
        return torch.randn(self.batch, 3, *self.size)


class _LogitsAndBoxes(nn.Module):
    """Takes no mask, so that at a fixed size the exporters can fold the position embeddings into constants."""

    def __init__(self, detector: nn.Module) -> None:
        from accel_detr.bench.synthetic import random_inputs

        super().__init__()
        self.detector = detector
        self.prompt = random_inputs(detector.config, 1, 1, 1).get("input_ids")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.prompt is None:
            outputs = self.detector(pixel_values=pixels)
            return outputs.logits, outputs.pred_boxes
        outputs = self.detector(pixel_values=pixels, input_ids=self.prompt.expand(len(pixels), -1))
        return outputs.logits[..., : self.prompt.shape[1]], outputs.pred_boxes


def export_onnx(model: nn.Module, case: Case) -> None:
    axes = {"pixels": {2: "height", 3: "width"}} if case.any_size else None
    path = case.folder / "model.onnx"
    torch.onnx.export(model, (case.example(),), path, input_names=["pixels"], dynamic_axes=axes, dynamo=False)
    _narrow_doubles(path)


def _narrow_doubles(path: Path) -> None:
    """The exporter makes doubles of Deformable DETR's coordinates, which ONNX Runtime cannot sample at."""
    import onnx
    from onnx import TensorProto, numpy_helper

    model = onnx.load(path)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float32"), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    onnx.save(model, path)


def export_openvino(model: nn.Module, case: Case) -> None:
    import openvino

    shape = [case.batch, 3, *((-1, -1) if case.any_size else case.size)]
    converted = openvino.convert_model(model, example_input=case.example(), input=[shape])
    openvino.save_model(converted, case.folder / "model.xml", compress_to_fp16=False)


def export_openvino_int8(model: nn.Module, case: Case) -> None:
    """NNCF's post-training quantisation, with its recipe for transformers."""
    import nncf
    import openvino

    if not (case.folder / "model.xml").exists():
        export_openvino(model, case)
    count = 300 if case.is_pretrained else 4  # more photos change its accuracy, and not its speed
    photos = coco.calibration_photos(case.coco, case.size, count) if case.coco else [case.example()[:1]] * 4
    samples = nncf.Dataset(photos, lambda pixels: pixels.repeat(case.batch, 1, 1, 1).numpy())
    converted = openvino.Core().read_model(case.folder / "model.xml")
    quantised = nncf.quantize(converted, samples, subset_size=len(photos), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantised, case.folder / "int8.xml", compress_to_fp16=False)


def _compiled(model: nn.Module, case: Case) -> Run:
    from torch._inductor import config

    config.freezing = True
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(case.folder / "inductor")
    return torch.compile(model, dynamic=None if case.any_size else False)


def _onnx_runtime(case: Case) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = case.threads
    session = onnxruntime.InferenceSession(case.folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda pixels: tuple(map(torch.from_numpy, session.run(None, {"pixels": pixels.numpy()})))


def _openvino(case: Case, file: str, in_fp32: bool = True) -> Run:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": case.threads}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if in_fp32 else {}  # left alone, it takes bf16 where the CPU has it
    request = openvino.Core().compile_model(case.folder / file, "CPU", settings).create_infer_request()
    return lambda pixels: tuple(map(torch.from_numpy, request.infer([pixels.numpy()], share_inputs=True).to_tuple()))


def check_fast_paths(run: Any, pixels: Tensor, repeats_sizes: bool) -> None:
    """Check that the last call was replayed, if its size came before, and that the products run on our kernels."""
    report = accel_detr.explain(run)
    assert not (repeats_sizes and report.no_graph), f"The last call was not replayed.\n{report}"
    with OperatorCounts() as operators:
        run(pixels)
    convolution = "convolve" if report.precision == "fp32" else f"convolve_{report.precision}"
    idle = [name for name in (convolution, f"linear_{report.precision}") if not operators.dense_kernel_calls[name]]
    assert not idle or "oneDNN" in str(report.kernels), f"The kernels {idle} did not run.\n{report}"


@dataclass(frozen=True)
class Runtime:
    #: From the loaded model, or from nothing if there is an `export`.
    start: Callable[[Any, Case], Run]
    export: Callable[[nn.Module, Case], None] | None = None
    #: Peers are compared within one precision.
    precision: str = "fp32"


OURS, STOCK = "accel_detr", "stock"
RUNTIMES = {
    STOCK: Runtime(lambda model, _: model),
    "torch.compile": Runtime(_compiled),
    "ONNX Runtime": Runtime(lambda _, case: _onnx_runtime(case), export_onnx),
    "OpenVINO": Runtime(lambda _, case: _openvino(case, "model.xml"), export_openvino),
    "OpenVINO from ONNX": Runtime(lambda _, case: _openvino(case, "model.onnx"), export_onnx),
    OURS: Runtime(lambda model, _: accel_detr.optimize(model, "cpu", graphs=True)),
    "OpenVINO default": Runtime(lambda _, case: _openvino(case, "model.xml", False), export_openvino, "bf16"),
    f"{OURS} bf16": Runtime(lambda model, _: accel_detr.optimize(model, "cpu", "bf16", graphs=True), None, "bf16"),
    "OpenVINO int8": Runtime(lambda _, case: _openvino(case, "int8.xml", False), export_openvino_int8, "int8"),
    f"{OURS} int8": Runtime(lambda model, _: accel_detr.optimize(model, "cpu", "int8", graphs=True), None, "int8"),
}
