"""accel_detr against the other ways to run a detector on a CPU (Linux). Needs `pip install '.[peers]'`.

Each peer has a process of its own, so that they share no threads and no memory. They take turns on the same inputs.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from accel_detr.bench.agreement import TOLERANCES
from accel_detr.bench.memory import resident_megabytes
from accel_detr.cpu import bindings, kernel_table
from accel_detr.errors import one_line
from accel_detr.reference.hardware import computes_natively, cpu_name
from benchmarks import coco
from benchmarks.architectures import ARCHITECTURES, usual_size
from benchmarks.runtimes import OURS, RUNTIMES, STOCK, Case, check_fast_paths

_WARM_UP = 3
_SETTLE_SECONDS = 0.25  # idle threads spin for a while, which would slow the next peer
#: A quicker call is timed right after an untimed one, as in a loop over frames. Waking the cores would be much of it.
_QUICK_SECONDS = 0.75
_state: dict[str, Any] = {}  # of a peer's process


def _enter(case: Case) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    _state.update(baseline=resident_megabytes(), coco=case.coco)


def _export(name: str, case: Case) -> float:
    model, export = case.load(), RUNTIMES[name].export
    assert export is not None
    start = time.perf_counter()
    export(model, case)
    return time.perf_counter() - start


def _start(name: str, case: Case) -> float:
    model = None if RUNTIMES[name].export else case.load()
    start = time.perf_counter()
    _state["run"] = RUNTIMES[name].start(model, case)
    return time.perf_counter() - start


def _pixels(shape: Sequence[int], seed: int) -> Tensor:
    if folder := _state.get("coco"):
        return coco.photo_batch(folder, shape, seed)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _turn(shape: Sequence[int], seed: int, wakes_first: bool) -> tuple[float, list[Any]]:
    pixels = _pixels(shape, seed)
    if wakes_first:
        _state["run"](pixels)
    start = time.perf_counter()
    outputs = _state["run"](pixels)
    return time.perf_counter() - start, [output.numpy() for output in outputs]


def _peak_megabytes() -> float:
    return resident_megabytes("VmHWM") - _state["baseline"]


def _check_fast_paths(shape: Sequence[int], repeats_sizes: bool) -> None:
    check_fast_paths(_state["run"], _pixels(shape, 0), repeats_sizes)


def _count_flops(shape: Sequence[int]) -> int:
    """Of stock's convolutions, linear layers and dense attention, done directly."""
    _state["run"].requires_grad_(False)  # the counter fails on a view of a parameter that was made without gradients
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        _state["run"](_pixels(shape, 0))
    return counter.get_total_flops()


def _fma_limit() -> float:
    start = time.perf_counter()
    return bindings.repeat_multiply_add(40_000_000) / (time.perf_counter() - start)


def _tile_rate(precision: str) -> float | None:
    """Of our inner loop alone, in operations a second."""
    start = time.perf_counter()
    return (
        bindings.repeat_product(precision, 100_000) / (time.perf_counter() - start)
        if kernel_table.places_of(precision)
        else None
    )


def _average_precision(case: Case, names: dict[int, str]) -> float | None:
    assert case.coco is not None
    return coco.average_precision(_state["run"], case.coco, case.size, names)


def _class_names() -> dict[int, str]:
    return _state["run"].detector.config.id2label


def _gaps(expected: list[Any], actual: list[Any]) -> tuple[float, float]:
    """The largest differences in logits and boxes, between queries paired by their boxes and logits.

    Two-stage models rank queries by scores that differ by less than rounding, so the order may differ.
    """
    wanted, got = (torch.cat([torch.from_numpy(part) for part in outputs], -1) for outputs in (expected, actual))
    nearest = torch.cdist(wanted, got, p=torch.inf).argmin(-1)
    gaps = (wanted - got.take_along_dim(nearest[..., None], 1)).abs().nan_to_num(torch.inf)
    return gaps[..., :-4].max().item(), gaps[..., -4:].max().item()


@dataclass
class Peer:
    process: ProcessPoolExecutor
    precision: str
    setup_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        time.sleep(_SETTLE_SECONDS)
        return self.process.submit(function, *arguments).result()

    def summary(self) -> dict[str, Any]:
        timed = [1000 * seconds for seconds in self.seconds[_WARM_UP:]]
        # The median, because rounding may swap a two-stage model's last query for another, which changes all the rest.
        logits, boxes = (statistics.median_high(column) for column in zip(*self.gaps, strict=True))
        return {
            "median_ms": statistics.median(timed),
            "times_ms": timed,
            "first_result_s": self.setup_seconds + self.seconds[0],
            "peak_mb": self.call(_peak_megabytes),
            "logits_gap": logits,
            "boxes_gap": boxes,
            "precision": self.precision,
            # A lower precision is checked by its AP, since its unused queries move far.
            "agrees": (logits <= TOLERANCES["logits"][0] and boxes <= TOLERANCES["pred_boxes"][0])
            if self.precision == "fp32"
            else None,
        }


def _shapes(case: Case) -> Iterator[tuple[int, ...]]:
    """With `any_size`, ever new sizes as DETR's processor makes them from photos, a third of them upright."""
    draw, short = random.Random(0), min(case.size)
    yield (case.batch, 3, *case.size)
    while True:
        size = (short, round(short * draw.uniform(1, 5 / 3)))[:: draw.choice([1, 1, -1])]
        yield (case.batch, 3, *(size if case.any_size else case.size))


def _new_process(case: Case) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (case,))


def compare(case: Case, names: Sequence[str], runs: int) -> dict[str, Any]:
    peers, failures, exports, limits = {}, {}, {}, []
    tile_rates: dict[str, list[float]] = {RUNTIMES[name].precision: [] for name in names if name.startswith(f"{OURS} ")}
    with ExitStack() as stack:
        for name in names:
            export = RUNTIMES[name].export
            if export is not None and export not in exports:
                with _new_process(case) as process:
                    exports[export] = process.submit(_export, name, case).result()
            peer = peers[name] = Peer(stack.enter_context(_new_process(case)), RUNTIMES[name].precision)
            peer.setup_seconds = (exports[export] if export else 0.0) + peer.call(_start, name, case)

        for seed, shape in zip(range(_WARM_UP + runs), _shapes(case), strict=False):
            outputs = {}
            for name, peer in list(peers.items()):
                try:
                    is_quick = seed >= _WARM_UP and not case.any_size and peer.seconds[-1] < _QUICK_SECONDS
                    seconds, outputs[name] = peer.call(_turn, shape, seed, is_quick)
                except Exception as error:  # an export may have frozen the size that it was made for
                    if name.startswith((STOCK, OURS)):
                        raise
                    failures[name] = one_line(error)
                    del peers[name]
                    continue
                peer.seconds.append(seconds)
                peer.gaps.append(_gaps(outputs[STOCK], outputs[name]))
            limits.append(peers[OURS].call(_fma_limit))
            for precision, rates in tile_rates.items():
                rates.append(peers[OURS].call(_tile_rate, precision))

        summaries = {name: peer.summary() for name, peer in peers.items()}
        for name, peer in peers.items():
            if name.startswith(OURS):
                peer.call(_check_fast_paths, shape, not case.any_size)
            # The other peers in fp32 have just been shown to agree with stock.
            if case.coco and case.is_pretrained and (name == OURS or peer.precision != "fp32"):
                summaries[name]["AP"] = peer.call(_average_precision, case, peers[OURS].call(_class_names))
        flops = None if case.any_size else peers[STOCK].call(_count_flops, shape)
    size = "mixed sizes" if case.any_size else "{}x{}".format(*case.size)
    return {
        "work": f"{case.model}, batch {case.batch}, {size}",
        "hardware": f"{cpu_name()}, {case.threads} threads",
        "flops": flops,
        "fma_limit": statistics.median(limits),
        "tile_rates": {precision: statistics.median(rates) for precision, rates in tile_rates.items() if all(rates)},
        "peers": summaries,
        "failures": failures,
    }


def describe(result: dict[str, Any]) -> str:
    peers, limits = result["peers"], {"fp32": result["fma_limit"], **result.get("tile_rates", {})}
    rates = ", ".join(f"{precision} {rate / 1e9:.0f}" for precision, rate in limits.items())
    lines = [
        f"{result['work']}; {result['hardware']}; limits in GOP/s: {rates}",
        f"{'':<20}{'median':>9}{'range':>15}{'to stock':>10}{'of limit':>10}{'first':>9}{'memory':>9}  logits, boxes",
    ]
    for name, peer in peers.items():
        limit = limits.get(peer.get("precision", "fp32"))
        share = f"{result['flops'] / limit / peer['median_ms'] * 1000:.0%}" if result["flops"] and limit else "-"
        spread = f"{min(peer['times_ms']):.0f}-{max(peer['times_ms']):.0f}"
        verdict = f"  AP {peer['AP']:.4f}" if "AP" in peer else "  unchecked" * (peer["agrees"] is None)
        lines.append(
            f"{name:<20}{peer['median_ms']:6.0f} ms{spread:>15}{peers[STOCK]['median_ms'] / peer['median_ms']:9.2f}x"
            f"{share:>10}{peer['first_result_s']:7.1f} s{peer['peak_mb']:6.0f} MB"
            f"  {peer['logits_gap']:.0e}, {peer['boxes_gap']:.0e}{verdict}{'  WRONG' * (peer['agrees'] is False)}"
        )
    lines += [f"{name:<20}failed: {error}" for name, error in result["failures"].items()]
    for ours in [name for name in peers if name.startswith(OURS)]:
        precision = peers[ours].get("precision", "fp32")
        alike = {name: peer for name, peer in peers.items() if peer.get("precision", "fp32") == precision}
        rivals = {
            name: peer["median_ms"] for name, peer in alike.items() if name != ours and peer["agrees"] is not False
        }
        if fastest := min(rivals, key=rivals.__getitem__, default=None):
            title = "Against" if ours == OURS else f"In {precision}, against"
            lines.append(f"{title} the fastest peer, {fastest}: {rivals[fastest] / peers[ours]['median_ms']:.2f}x")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    kinds = f"a checkpoint such as facebook/detr-resnet-50, a family such as rt_detr, or {', '.join(ARCHITECTURES)}"
    parser.add_argument("model", help=kinds)
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--mixed", action="store_true", help="a new size for every image")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--without", nargs="+", default=[], choices=sorted(RUNTIMES.keys() - {STOCK, OURS}))
    parser.add_argument("--json", type=Path, help="also write every time to this file, for benchmarks.chart")
    coco_help = "a COCO folder, to calibrate OpenVINO's int8 on its train2017, and to time and score on its val2017"
    parser.add_argument("--coco", type=Path, help=coco_help)
    options = parser.parse_args(arguments)
    if not computes_natively(torch.device("cpu"), torch.bfloat16):
        options.without += [name for name, runtime in RUNTIMES.items() if runtime.precision == "bf16"]
    with tempfile.TemporaryDirectory() as folder:
        size = (options.size[0], options.size[1]) if options.size else usual_size(options.model)
        case = Case(options.model, options.batch_size, size, options.mixed, options.threads, Path(folder), options.coco)
        result = compare(case, [name for name in RUNTIMES if name not in options.without], options.runs)
    print(describe(result))
    if options.json:
        options.json.write_text(json.dumps(result, indent=1))
    return 0 if result["peers"][OURS]["agrees"] else 1


if __name__ == "__main__":
    raise SystemExit(main())
