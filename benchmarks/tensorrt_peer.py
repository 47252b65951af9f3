"""A model as a TensorRT 10 or 11 engine in fp16, built from its ONNX export for one input size."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.backend import Backend

_OUTPUTS = ["logits", "pred_boxes"]


class _Detections(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(pixel_values=pixel_values)
        return tuple(outputs[name] for name in _OUTPUTS)


def export(model: nn.Module, pixels: Tensor, path: Path) -> None:
    names = {"input_names": ["pixel_values"], "output_names": _OUTPUTS}
    torch.onnx.export(_Detections(model).eval(), (pixels,), str(path), opset_version=17, dynamo=False, **names)  # type: ignore[arg-type]


def build(model: nn.Module, pixels: Tensor, backend: Backend) -> Callable[[], dict[str, Tensor]]:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    builder = tensorrt.Builder(logger)
    config = builder.create_builder_config()
    if hasattr(tensorrt.BuilderFlag, "FP16"):
        network = builder.create_network(0)
        config.set_flag(tensorrt.BuilderFlag.FP16)
    else:  # it takes its types from the file
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        model, pixels = model.half(), pixels.half()
    parser = tensorrt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        export(model, pixels, Path(folder, "model.onnx"))
        if not parser.parse_from_file(str(Path(folder, "model.onnx"))):
            raise RuntimeError(f"TensorRT cannot read the export: {parser.get_error(0)}")
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT could not build an engine.")
    runtime = tensorrt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context, types = (
        engine.create_execution_context(),
        {tensorrt.float16: torch.float16, tensorrt.float32: torch.float32},
    )
    outputs = [
        pixels.new_empty(tuple(engine.get_tensor_shape(name)), dtype=types[engine.get_tensor_dtype(name)])
        for name in _OUTPUTS
    ]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        for name, tensor in zip(["pixel_values", *_OUTPUTS], [*inputs, *outputs], strict=True):
            context.set_tensor_address(name, tensor.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run its engine.")
        return outputs

    replay = backend.capture(run, [pixels.clone()], None)

    def replayed(kept_alive: Any = (logger, runtime, engine, context)) -> dict[str, Tensor]:
        return dict(zip(_OUTPUTS, replay([pixels]), strict=True))

    return replayed
