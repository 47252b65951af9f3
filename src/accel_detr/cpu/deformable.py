"""Registers csrc/deformable_attention.cpp as the CPU kernel of the deformable attention operator."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_detr.common import torch_ops
from accel_detr.cpu import buffers, native, structs
from accel_detr.cpu.functional import is_plain
from accel_detr.cpu.launch import Launch
from accel_detr.cpu.packed_weights import FLOATS
from accel_detr.errors import InputError
from accel_detr.reference.deformable import Shapes, check_arguments
from accel_detr.reference.placement import Placement

VALUE_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
#: Pixel numbers are 32-bit, and the kernel steps two rows past a map before it tests them.
MAX_PIXELS = 2**29
_PACK_FROM_SAMPLES_PER_PIXEL = 8
_MOST_POINTS = 64  # mirrors csrc/placement.cpp


class _Problem(structs.Problem):
    _fields_ = (
        *native.fields(ctypes.c_int64, "batch pixels heads channels queries points value_type discrete"),
        *native.fields(ctypes.c_void_p, "widths heights starts value locations weights output"),
    )


class _Gradients(ctypes.Structure):
    _fields_ = native.fields(ctypes.c_void_p, "output value locations weights")


def _table(entries: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Return a table for the kernels. `torch.tensor` would follow the default device."""
    return torch.from_numpy(np.array(entries, np.int32 if dtype == torch.int32 else np.float32))


@lru_cache(maxsize=64)
def _level_tables(sizes: tuple[int, ...], points: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return the width, height and first pixel of each point's level."""
    columns: tuple[list[int], ...] = ([], [], [])
    start = 0
    for height, width, count in zip(sizes[0::2], sizes[1::2], points, strict=True):
        level = (width, height, start) if height * width else (0, 0, start)
        for column, entry in zip(columns, level, strict=True):
            column += [entry] * count
        start += height * width
    return tuple(_table(column, torch.int32) for column in columns)


def _describe(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> _Problem:
    check_arguments(value, list(zip(sizes[0::2], sizes[1::2], strict=True)), locations, weights, points)
    if value.dtype not in VALUE_TYPES or value.shape[1] > MAX_PIXELS:
        raise InputError(
            f"The CPU kernel cannot take a {value.dtype} value of shape {list(value.shape)}. "
            "Call accel_detr.ops.deformable_attention, which can."
        )
    widths, heights, starts = _level_tables(tuple(sizes), tuple(points))
    problem = _Problem(*value.shape, locations.shape[1], sum(points), VALUE_TYPES[value.dtype], discrete)
    problem.reads(widths=widths, heights=heights, starts=starts)
    problem.reads(value=value.contiguous(), locations=_floats(locations), weights=_floats(weights))
    return problem


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def forward(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> Tensor:
    problem = _describe(value, sizes, locations, weights, points, discrete)
    output = buffers.empty(problem.batch, problem.queries, problem.heads * problem.channels)
    problem.writes(output=output)
    rereads = problem.queries * problem.points >= _PACK_FROM_SAMPLES_PER_PIXEL * problem.pixels
    one_head = problem.pixels * problem.channels * value.element_size()
    Launch.of("deformable_attention_forward", problem, one_head if rereads and problem.heads > 1 else 0).run()
    return output.to(value.dtype)


def can_place(value: Tensor, shapes: Shapes, placement: Placement) -> bool:
    """Tell whether `place_samples` takes these arguments."""
    references, offsets, scores, points = placement[:4]
    if not (is_plain(offsets, *FLOATS) and is_plain(scores, offsets.dtype) and is_plain(references, *FLOATS)):
        return False
    if placement.spread is not None and not (
        is_plain(placement.spread, *FLOATS) and len(placement.spread) == sum(points)
    ):
        return False
    has_references = references.ndim == 4 and references.shape[2] in (1, len(shapes)) and references.shape[3] in (2, 4)
    grid = (*references.shape[:2], value.shape[2], sum(points))
    fits = has_references and scores.shape == grid and offsets.shape == (*grid, 2) and len(points) == len(shapes)
    return fits and scores.numel() > 0 and sum(points) <= _MOST_POINTS and all(map(all, shapes))


@lru_cache(maxsize=64)
def _point_tables(
    shapes: tuple[tuple[int, int], ...], points: tuple[int, ...], level_stride: int
) -> tuple[Tensor, Tensor]:
    """Return where each point's reference starts, and the size of a pixel of its level."""
    levels = [level for level, count in enumerate(points) for _ in range(count)]
    steps = [(1 / shapes[level][1], 1 / shapes[level][0]) for level in levels]
    return _table([level * level_stride for level in levels], torch.int32), _table(steps, torch.float32)


def place_samples(shapes: Shapes, placement: Placement) -> tuple[Tensor, Tensor]:
    """Return the samples' locations [B,Q,H,P,2] and their weights [B,Q,H,P], in fp32."""
    references, scores = _floats(placement.references), placement.scores
    batch, queries, heads, points = scores.shape
    levels, size = references.shape[2:]
    reference_of, pixel_steps = _point_tables(tuple(shapes), tuple(placement.points), size if levels > 1 else 0)
    problem = structs.Placement(batch * queries, heads, points, size, levels * size, scale=placement.scale)
    problem.reads(reference_of=reference_of, pixel_steps=pixel_steps, references=references)
    problem.reads(offsets=structs.as_rows(placement.offsets.flatten(2)), scores=structs.as_rows(scores.flatten(2)))
    problem.reads(spread=None if placement.spread is None else _floats(placement.spread))
    locations, weights = buffers.empty(*scores.shape, 2), buffers.empty(*scores.shape)
    problem.writes(locations=locations, weights=weights)
    Launch.of("place_samples", problem).run()
    return locations, weights


def _backward(
    grad_output: Tensor,
    value: Tensor,
    sizes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _describe(value, sizes, locations, weights, points, discrete)
    upstream = _floats(grad_output).view(problem.batch, problem.queries, problem.heads * problem.channels)
    grad_value = value.new_zeros(value.shape, dtype=torch.float32)
    grad_locations, grad_weights = (t.new_empty(t.shape, dtype=torch.float32) for t in (locations, weights))
    gradients = _Gradients(*(t.data_ptr() for t in (upstream, grad_value, grad_locations, grad_weights)))
    native.library().deformable_attention_backward(
        ctypes.byref(problem), ctypes.byref(native.threads()), ctypes.byref(gradients)
    )
    return grad_value.to(value.dtype), grad_locations.to(locations.dtype), grad_weights.to(weights.dtype)


torch_ops.register_deformable_attention("cpu", forward, _backward)
