"""Draws the results that `benchmarks.peers --json` wrote."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.runtimes import OURS


def draw(results: Sequence[dict[str, Any]]) -> Figure:
    names = list(dict.fromkeys(name for result in results for name in result["peers"]))
    figure = Figure(figsize=(1.5 + 3.1 * len(results), 0.9 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, result in zip(panels, results, strict=True):
        times = {name: peer["median_ms"] for name, peer in result["peers"].items() if peer["agrees"] is not False}
        colours = ["#0b6e99" if name.startswith(OURS) else "#b4bcc2" for name in times]
        bars = axes.barh([names.index(name) for name in times], list(times.values()), color=colours)
        axes.bar_label(bars, fmt="%.0f ms", padding=3, fontsize=9)
        axes.set_title(result["work"].replace(", ", "\n", 1), loc="left", fontsize=10)
        axes.set(xlim=(0, 1.3 * max(times.values())), xticks=[])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.supxlabel(
        f"Median time on {results[0]['hardware']}. In fp32 unless named otherwise. Shorter is better.", fontsize=9
    )
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/benchmarks.svg"))
    options = parser.parse_args(arguments)
    figure = draw([json.loads(path.read_text()) for path in options.results])
    with matplotlib.rc_context({"svg.hashsalt": "accel_detr"}):  # the same results give the same file
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
