"""`Preprocessing` as ONNX operators, in front of a model: bytes of any size go in."""

from typing import Any

import onnx
from PIL import Image

from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.errors import InputError
from accel_detr.media.resizing import Sizing

_MODES = {
    Image.Resampling.NEAREST: 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
    Image.Resampling.BILINEAR: 'mode = "linear"',
    Image.Resampling.BICUBIC: 'mode = "cubic"',
}


def check_expressible(settings: Preprocessing) -> None:
    if settings.resample not in _MODES:
        raise InputError(
            f"ONNX cannot resize with {settings.resample.name}, as this processor does. Leave out --end-to-end."
        )


def prepend(model: Any, settings: Preprocessing) -> None:
    """Put the preprocessing in front of an `onnx.ModelProto`, which then computes its inputs from `images`."""
    needed = [value.name for value in model.graph.input]
    graph = onnx.parser.parse_graph(_text(settings, needed))
    read = set(needed)
    for node in reversed(list(graph.node)):
        if node.output[0] in read:
            read.update(node.input)
        else:  # runtimes warn of these
            graph.node.remove(node)
    graph = onnx.compose.add_prefix_graph(graph, "prelude_", rename_inputs=False, rename_outputs=False)
    nodes = [*graph.node, *model.graph.node]
    del model.graph.input[:], model.graph.node[:]
    model.graph.input.extend(graph.input)
    model.graph.node.extend(nodes)


def _numbers(name: str, *values: int) -> str:
    return f"{name} = Constant <value_ints = {list(values)}> ()"


def _text(settings: Preprocessing, needed: list[str]) -> str:
    """Return the preprocessing graph in ONNX's text syntax. Sizes are pairs of height and width."""
    sizing, averages = settings.sizing, settings.antialias and settings.resample != Image.Resampling.NEAREST
    filtering = "antialias = 1, exclude_outside = 1, cubic_coeff_a = -0.5" if averages else "antialias = 0"
    gain, offset = (", ".join(f"{number:.9e}" for number in part) for part in (settings.gain, settings.offset))
    lines = [
        *(_numbers("one", 1), _numbers("two", 2)),
        "original = Shape <start = 1, end = 3> (images)",
        "batch = Shape <end = 1> (images)",
        *_resized(sizing),
        _numbers("canvas", *sizing.frame[::-1]) if sizing.frame else "canvas = Identity (size)",
        "floats = Cast <to = 1> (images)",
        "planes = Transpose <perm = [0, 3, 1, 2]> (floats)",
        "front = Shape <end = 2> (planes)",
        "shape = Concat <axis = 0> (front, size)",
        f"resized = Resize <{_MODES[settings.resample]}, {filtering}> (planes, , , shape)",
        f"gain = Constant <value = float[3,1,1] {{{gain}}}> ()",
        f"offset = Constant <value = float[3,1,1] {{{offset}}}> ()",
        "scaled = Mul (resized, gain)",
        "normalised = Add (scaled, offset)",
        *("margin = Sub (canvas, size)", _numbers("before", 0, 0, 0, 0, 0, 0), _numbers("before_mask", 0, 0, 0, 0)),
        "pads = Concat <axis = 0> (before, margin)",
        f"pixel_values = {'Pad (normalised, pads)' if sizing.frame else 'Identity (normalised)'}",
        *(f"{name}_f = Cast <to = 1> ({name})" for name in ("original", "canvas", "size")),
        "stretch = Div (canvas_f, size_f)",
        "spanned = Mul (original_f, stretch)",
        "both = Concat <axis = 0> (spanned, original_f)",
        "places = Constant <value = int64[2,4] {1, 0, 1, 0, 3, 2, 3, 2}> ()",
        "extent = Gather (both, places)",
    ]
    if "pixel_mask" in needed:
        lines += [
            "mask_shape = Concat <axis = 0> (batch, size)",
            "visible = ConstantOfShape <value = int64[1] {1}> (mask_shape)",
            "mask_pads = Concat <axis = 0> (before_mask, margin)",
            "pixel_mask = Pad (visible, mask_pads)",
        ]
    outputs = ", ".join(needed)
    return f"prelude (uint8[batch, height, width, 3] images) => ({outputs}) {{\n" + "\n".join(lines) + "\n}"


def _resized(sizing: Sizing) -> list[str]:
    """Return the ONNX lines that compute `Sizing.resized` in integers."""
    if sizing.rule == "exactly":
        lines = [_numbers("wanted", sizing.second, sizing.first)]
    elif sizing.rule == "within":
        lines = _within("original", (sizing.second, sizing.first), "wanted")
    elif sizing.rule == "unchanged":
        lines = ["wanted = Identity (original)"]
    else:
        lines = [
            *(_numbers("least", sizing.first), _numbers("most", sizing.second)),
            *("short = ReduceMin (original)", "long = ReduceMax (original)"),
            *("reach = Mul (long, least)", "room = Mul (short, most)", "is_capped = Greater (reach, room)"),
            *("by_short = Mul (original, least)", "usual = Div (by_short, short)"),
            *("by_long = Mul (original, most)", "half = Div (long, two)", "rounded = Add (by_long, half)"),
            *("capped = Div (rounded, long)", "wanted = Where (is_capped, capped, usual)"),
        ]
    if sizing.frame:
        shrunk = _within("wanted", sizing.frame[::-1], "framed")
        return [*lines, *shrunk, "fitting = Min (wanted, framed)", "size = Max (fitting, one)"]
    return [
        *lines,
        *(_numbers("thinnest", max(sizing.thinnest, sizing.multiple)), _numbers("step", sizing.multiple)),
        *("thick = Max (wanted, thinnest)", "thick_f = Cast <to = 1> (thick)", "step_f = Cast <to = 1> (step)"),
        *("steps_f = Div (thick_f, step_f)", "whole = Round (steps_f)", "steps = Cast <to = 7> (whole)"),
        "size = Mul (steps, step)",
    ]


def _within(size: str, bounds: tuple[int, ...], result: str) -> list[str]:
    """Return the ONNX lines that scale `size` to fit within `bounds`.

    Each side is the lesser of its bound, and of what the other side's bound allows.
    """
    return [
        _numbers(f"{result}_bounds", *bounds),
        _numbers(f"{result}_other_bounds", *bounds[::-1]),
        _numbers(f"{result}_swap", 1, 0),
        f"{result}_other = Gather ({size}, {result}_swap)",
        f"{result}_product = Mul ({size}, {result}_other_bounds)",
        f"{result}_allowed = Div ({result}_product, {result}_other)",
        f"{result} = Min ({result}_allowed, {result}_bounds)",
    ]
