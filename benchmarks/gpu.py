"""The CUDA backend against its peers, with random weights. ci/cuda.sh runs this."""

import argparse
import copy
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import accel_detr
from accel_detr import registry
from accel_detr.backend import Backend
from accel_detr.bench.agreement import compare_as_sets, exact_float32
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.operator import CHANNELS, HEADS, POINTS, STRIDES
from accel_detr.bench.result import Difference, describe_device
from accel_detr.bench.stock import stock_deformable_attention
from accel_detr.bench.synthetic import family_config, random_inputs, random_model
from accel_detr.bench.timing import time_side_by_side
from accel_detr.common import library
from accel_detr.common.precision import Precision
from accel_detr.cuda import deformable

MODELS = ("detr", "deformable_detr")
TYPES = ("fp16", "fp32")
Peers = dict[str, Callable[[], Any]]


class Bench:
    image_size, operator_size, batch, queries, assignments = (800, 1066), (800, 1333), 4, 300, (208, 300, 100)
    runs, calls_per_graph = 30, 20

    def __init__(self) -> None:
        self.backend = registry.select("cuda", torch.device("cpu")).backend
        self.device = self.backend.device_for(torch.device("cpu"))

    def model(self, family: str) -> Any:
        return random_model(family_config(family)).to(self.device)

    def compile_stock(self, model: Any) -> Any:
        return torch.compile(model, mode="reduce-overhead", dynamic=False)

    def table(self, title: str, peers: Peers, per_call: int = 1) -> None:
        """The first peer is the baseline."""

        def finished(peer: Callable[[], Any]) -> None:
            peer()
            self.backend.synchronize(self.device)

        timings = time_side_by_side(
            {name: partial(finished, peer) for name, peer in peers.items()}, self.runs, warmup=3
        )
        baseline = next(iter(timings.values())).median_ms
        print(f"\n{title}")
        for name, timing in timings.items():
            print(
                f"  {name:<42}{1000 * timing.median_ms / per_call:>11.1f} us{baseline / timing.median_ms:>8.2f}x",
                flush=True,
            )

    def models(self, family: str, precision: str, only_compile: bool = False) -> None:
        stock = self.model(family)
        inputs = {name: t.to(self.device) for name, t in random_inputs(stock.config, 1, *self.image_size).items()}
        cast = copy.deepcopy(stock).to(Precision(precision).dtype)  # faster for stock than autocast
        cast_inputs = inputs | {"pixel_values": inputs["pixel_values"].to(Precision(precision).dtype)}
        compiled = partial(self.compile_stock(cast), **cast_inputs)
        if only_compile:
            compiled()
            return

        def ours(**options: Any) -> Any:
            return accel_detr.optimize(copy.deepcopy(stock), "cuda", precision, **options)

        optimized = {"optimized": ours(), "optimized, graphs": ours(graphs=True)}
        peers: Peers = {"stock": partial(cast, **cast_inputs), "stock, compiled (reduce-overhead)": compiled}
        if family != "detr":
            without = optimized["optimized, graphs, without the kernel"] = ours(graphs=True)
            without._runtime.backend.deformable_attention = Backend().deformable_attention
            if layer := hub_layer():
                peers["stock with the hub's kernel"] = partial(with_layer(cast, layer), **cast_inputs)
            with OperatorCounts() as operators:
                optimized["optimized"](**inputs)
            assert operators.native_kernel_calls == stock.config.encoder_layers + stock.config.decoder_layers
        peers |= {name: partial(model, **inputs) for name, model in optimized.items()}
        self.table(f"{family}, batch 1, {self.image_size[0]}x{self.image_size[1]}, {precision}", peers)

        for name, model in optimized.items():
            assert (accel_detr.explain(model).replays >= self.runs) == ("graphs" in name), accel_detr.explain(model)
            with exact_float32():
                gap = compare_as_sets(stock(**inputs), [model(**inputs) for _ in range(3)][-1], precision != "fp32")
            assert gap.largest <= gap.allowed, (name, gap)

    def operator(self, precision: str, encoder: bool) -> None:
        shapes = [(math.ceil(self.operator_size[0] / s), math.ceil(self.operator_size[1] / s)) for s in STRIDES]
        pixels, dtype = sum(h * w for h, w in shapes), Precision(precision).dtype
        grid = (self.batch, pixels if encoder else self.queries, HEADS, len(shapes), POINTS)
        draw = partial(torch.rand, device=self.device)
        value, upstream = (
            draw(self.batch, pixels, HEADS, CHANNELS).to(dtype),
            draw(*grid[:2], HEADS * CHANNELS).to(dtype),
        )
        locations, weights = draw(*grid, 2), draw(grid)
        flat = (locations.flatten(3, 4), weights.flatten(3, 4), [POINTS] * len(shapes), False)
        expected = stock_deformable_attention(value.float(), shapes, locations, weights)
        gap = Difference.by_norm(expected, library.deformable_attention(value, shapes, *flat), 1e-3)
        assert gap.largest <= gap.allowed, gap

        launcher = deformable.bind(value, [side for shape in shapes for side in shape], *flat)
        forward: Peers = {"optimized": launcher.forward}
        backward: Peers = {
            f"optimized, {route}" + " (chosen)" * (route == launcher.best_route()): partial(
                launcher.backward, upstream, route
            )
            for route in ("atomic", "linked", "sorted")
        }
        rounded = (locations.to(dtype), weights.to(dtype))  # the peers need one type
        if kernel := hub_kernel():
            sizes = torch.tensor(shapes, device=self.device)
            arguments = (value, sizes, sizes.prod(1).cumsum(0) - sizes.prod(1), *rounded)
            forward = {"the hub's kernel": lambda: kernel.ms_deform_attn_forward(*arguments, 64)} | forward
            backward = {"the hub's kernel": lambda: kernel.ms_deform_attn_backward(*arguments, upstream, 64)} | backward
        forward = {"grid_sample": lambda: stock_deformable_attention(value, shapes, *rounded)} | forward
        calls = 1 if encoder else self.calls_per_graph
        for direction, peers in (("forward", forward), ("backward", backward)):
            title = f"Operator {direction}, batch {self.batch}, {grid[1]} queries, {precision} (in a graph; warm cache)"
            self.table(title, {name: self._graph_of(peer, calls) for name, peer in peers.items()}, calls)

    def _graph_of(self, work: Callable[[], Any], calls: int) -> Callable[[], Any]:
        """Takes Python out of the time. The gaps between kernels stay, so it is an upper bound on kernel time."""

        def repeated(inputs: Sequence[Tensor]) -> list[Tensor]:
            for _ in range(calls):
                work()
            return []

        token = [torch.zeros(1, device=self.device)]
        return partial(self.backend.capture(repeated, token, None), token)

    def assignment(self) -> None:
        problems, queries, targets = self.assignments
        counts = torch.full((problems,), targets, device=self.device)
        predicted, wanted = (torch.rand(problems, side, 4, device=self.device) for side in (queries, targets))
        costs = {
            "uniform": torch.rand(self.assignments, device=self.device),
            "L1 box": (predicted[:, :, None] - wanted[:, None]).abs().sum(-1),
        }
        for kind, cost in costs.items():
            peers: Peers = {
                "SciPy, with transfers": partial(Backend().linear_assignment, cost, counts),
                "optimized": partial(torch.ops.accel_detr.linear_assignment, cost, counts),
            }
            totals = (cost.double().gather(1, peer()[:, None]).sum((1, 2)) for peer in peers.values())
            torch.testing.assert_close(*totals)
            self.table(f"{problems} assignments of {queries}x{targets}, {kind} costs", peers)

    def steps(self) -> Iterator[Callable[[], None]]:
        """The quickest first, so that a run that is cut short still has results."""
        yield self.assignment
        yield from (partial(self.operator, precision, encoder) for precision in TYPES for encoder in (False, True))
        yield from (partial(self.models, family, precision) for precision in TYPES for family in MODELS)


def hub_kernel() -> Any:
    """kernels-community/deformable-detr, if it is already on this machine."""
    if os.environ.get("HF_HUB_OFFLINE") != "1":
        return None
    try:
        import kernels

        return kernels.get_kernel("kernels-community/deformable-detr")
    except Exception:  # not installed, not cached, or not built for this torch
        return None


def hub_layer() -> Any:
    return getattr(getattr(hub_kernel(), "layers", None), "MultiScaleDeformableAttention", None)


def with_layer(model: Any, layer: Any) -> Any:
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if type(getattr(module, "attn", None)).__name__ == layer.__name__:
            module.attn = layer()
    return model


@torch.no_grad()
def main(bench: Bench, argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-compile", nargs=2, metavar=("FAMILY", "PRECISION"), help="fill Inductor's cache")
    if only := parser.parse_args(argv).only_compile:
        return bench.models(only[0], only[1], only_compile=True)
    hub = "installed" if hub_kernel() else "not installed"
    print(f"{describe_device(bench.device)}, torch {torch.__version__}. The hub's kernel is {hub}.")
    failures = 0
    for step in bench.steps():
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            step()
        except Exception:  # the other tables are still worth having
            traceback.print_exc()
            failures += 1
    if failures:
        raise SystemExit(f"{failures} of the benchmarks failed.")


if __name__ == "__main__":
    main(Bench())
