"""Whole forwards on a GPU."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import accel_detr
from accel_detr.bench.agreement import compare_as_sets, compare_outputs, compare_replay, exact_float32
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.synthetic import random_inputs
from accel_detr.common.precision import Precision
from benchmarks import tensorrt_peer
from benchmarks.gpu_bench import Bench, Rows, Work, require
from benchmarks.gpu_operators import hub_layer, with_layer


class Forward:
    """One model on one batch without padding. Each method makes a row."""

    def __init__(self, bench: Bench, name: str, batch: int, precision: str) -> None:
        self._bench, self._model, self._precision = bench, partial(bench.model, name), Precision(precision)
        height, width = bench.cases[name].size
        self.title = f"{name}, batch {batch}, {height}x{width}, {precision}"
        self._pixels: Tensor = random_inputs(self._model().config, batch, height, width)["pixel_values"].to(
            bench.device
        )

    def stock(self, change: Any = lambda model: model, layout: Any = torch.contiguous_format) -> Work:
        """Cast to the precision, which is faster for stock than autocast."""
        model, pixels = (
            part.to(self._precision.dtype).to(memory_format=layout) for part in (self._model(), self._pixels)
        )
        return partial(change(model), pixel_values=pixels)

    def eager(self) -> Work:
        model, stock = self._optimized(), partial(self._model(), pixel_values=self._pixels)
        run = partial(model, pixel_values=self._pixels)
        with exact_float32():
            if self._precision is Precision.FP32:
                self._require_float32_accuracy(stock, run)
            else:
                require(*compare_outputs(stock, run, half=True).values())
        with OperatorCounts() as operators:
            run()
        ran: Counter[str] = operators.counts
        layers = accel_detr.explain(model).replaced.get("deformable attention layers", 0)
        assert ran["accel_detr::deformable_attention_around"] == layers, ran
        assert ran["accel_detr_cuda::layer_norm"], ran
        return run

    def _require_float32_accuracy(self, stock: Work, run: Work) -> None:
        """Some random models amplify rounding past the usual limits. Stock's own distance from float64 shows that."""
        exact = partial(self._model().double(), pixel_values=self._pixels.double())
        stocks, ours = (compare_outputs(exact, work, half=False) for work in (stock, run))
        for name, gap in ours.items():
            if gap.largest > gap.allowed:
                print(
                    f"  {name} is {gap.largest:.1e} from float64's, and stock's {stocks[name].largest:.1e}", flush=True
                )
                assert gap.largest <= 3 * stocks[name].largest

    def graphs(self, compile: bool = False) -> Work:
        model, inputs = self._optimized(graphs=True, compile=compile), {"pixel_values": self._pixels}
        # The compiler's own kernels round in other places, and in fp32 cuDNN may take other routes to TF32.
        require(compare_replay(self._optimized(), model, inputs, rounds_differently=compile))
        report = accel_detr.explain(model)
        assert report.replays and ("compiled" in report.mode) == compile, report  # noqa: PT018
        return partial(model, **inputs)

    def graphs_on_libraries(self) -> Work:
        with mock.patch("accel_detr.cuda.routes.by_fastest", lambda route, *_: route(None)):
            return self.graphs()

    def tensorrt(self) -> Work:
        run = tensorrt_peer.build(self._model(), self._pixels, self._bench.backend)
        gap = compare_as_sets(run(), self._model()(pixel_values=self._pixels), half=True)
        print(f"  TensorRT differs from stock by {gap.largest:.3f} of the outputs' spread", flush=True)
        return run

    def _optimized(self, **options: Any) -> Any:
        return accel_detr.optimize(self._model(), "cuda", self._precision, **options)


def ours(bench: Bench, names: Sequence[str]) -> None:
    """The figures that matter most come first."""
    settings = [(batch, "fp16") for batch in bench.batches] + [(1, "fp32")]
    settings += [(1, "bf16")] * bench.backend.supports(torch.bfloat16, bench.device)
    for index, (batch, precision) in enumerate(settings):
        for name in names:
            with bench.attempt(name):
                forward = Forward(bench, name, batch, precision)
                rows: Rows = {"stock": forward.stock, "ours, graphs": forward.graphs, "ours, eager": forward.eager}
                more: Rows = {
                    "ours, graphs, on cuDNN and cuBLAS": forward.graphs_on_libraries,
                    "stock, channels-last": partial(forward.stock, layout=torch.channels_last),
                }
                bench.table(forward.title, {**rows, **({} if index else more)}, runs=max(bench.runs // batch, 3))
        print(f"\nKernels so far: {bench.backend.kernels_for(Precision(precision))}", flush=True)


def peers(bench: Bench, names: Sequence[str]) -> None:
    """These take minutes to build, so ci/cuda.sh gives each model a step of its own."""
    has_tensorrt = tensorrt_peer.is_installed()
    print(f"TensorRT is {'' if has_tensorrt else 'not '}installed.")
    for batch in bench.batches:
        for name in names:
            torch.compiler.reset()
            forward = Forward(bench, name, batch, "fp16")
            rows = {
                "ours, graphs": forward.graphs,
                "stock, compiled with graphs": partial(forward.stock, bench.compile_stock),
            }
            if has_tensorrt:
                rows["TensorRT, in a graph"] = forward.tensorrt
            if (layer := hub_layer()) and bench.cases[name].family != "detr":
                rows["stock with the hub's kernel"] = partial(forward.stock, partial(with_layer, layer=layer))
            if batch == 1:
                rows["ours, compiled with graphs"] = partial(forward.graphs, compile=True)
            bench.table(forward.title, rows)  # type: ignore[arg-type]
