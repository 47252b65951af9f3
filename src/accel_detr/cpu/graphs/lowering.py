"""Kernels for those of torch's operators whose result they match bit for bit.

A replay must equal the call that it recorded, in which torch ran these. So this has copies, and arithmetic that rounds
once. What approximates, such as a softmax, is either one of our kernels in every call, or torch's in every call.

Each function gets the operator's result and its arguments, and returns launches that would write that result. A None
among them, or in place of them, leaves the operator to torch.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.tensors import map_tensors, tensors_in
from accel_detr.cpu import bindings, native
from accel_detr.cpu.elementwise import Operation, launch_for
from accel_detr.cpu.graphs.steps import Buffer
from accel_detr.cpu.launch import Launch
from accel_detr.cpu.packed_weights import FLOATS
from accel_detr.cpu.structs import Picking, Rows, pitch_of

aten = torch.ops.aten
Launches = Sequence[Launch | None] | None


def _copy(result: Tensor, source: Tensor, *_: Any, **__: Any) -> Launches:
    return [launch_for(Operation.COPY, result, source)]


def _copy_into(result: Tensor, target: Tensor, source: Any, non_blocking: bool = False) -> Launches:
    return _copy(result, source)


def _fill(result: Tensor, *_: Any, **__: Any) -> Launches:
    """Fill the result with the one value that torch has put there."""
    return _copy(result, result[(0,) * result.ndim].clone())


def _concatenate(result: Tensor, pieces: list[Tensor], dim: int = 0) -> Launches:
    pieces = [piece for piece in pieces if piece.numel()]
    targets = result.split([piece.shape[dim] for piece in pieces], dim)
    return [launch_for(Operation.COPY, target, piece) for target, piece in zip(targets, pieces, strict=True)]


def _stack(result: Tensor, pieces: list[Tensor], dim: int = 0) -> Launches:
    return _concatenate(result, [piece.unsqueeze(dim) for piece in pieces], dim)


def _repeat(result: Tensor, x: Tensor, counts: list[int]) -> Launches:
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis in reversed(range(len(counts))):
        result, x = result.unflatten(axis, (counts[axis], -1)), x.unsqueeze(axis)
    return _copy(result, x)


def _pad(result: Tensor, x: Tensor, margins: list[int], value: float = 0) -> Launches:
    if min(margins, default=0) < 0 or result.dtype not in FLOATS:
        return None
    inside = result
    for axis, before in enumerate(margins[::2], 1):
        inside = inside.narrow(-axis, before, x.shape[-axis])
    border = torch.full((), value, dtype=result.dtype, device="cpu")
    return [launch_for(Operation.COPY, result, border), launch_for(Operation.COPY, inside, x)]


def _upsample(result: Tensor, x: Tensor, size: list[int], *scales: float | None) -> Launches:
    if list(size) != [2 * side for side in x.shape[2:]] or not set(scales) <= {None, 2.0}:
        return None
    return _copy(result.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)), x[:, :, :, None, :, None])


def _arithmetic(operation: Operation, result: Tensor, *inputs: Any, **factor: float) -> Launches:
    """Apply an operation that rounds once. `factor` is torch's `alpha` or `value`."""
    if any(value != 1 for value in factor.values()):
        return None
    # torch's kernels differ in whether they round a number or a wider tensor to bf16 first.
    is_uniform = all(isinstance(x, Tensor) and x.dtype == result.dtype for x in inputs)
    return [launch_for(operation, result, *inputs)] if is_uniform or result.dtype == torch.float32 else None


def _clamp(result: Tensor, x: Tensor, low: float | None = None, high: float | None = None) -> Launches:
    limits = (-math.inf if low is None else low, math.inf if high is None else high)
    return None if any(map(math.isnan, limits)) else [launch_for(Operation.CLAMP, result, x, *limits)]


def _masked_fill(result: Tensor, x: Tensor, mask: Tensor, value: float) -> Launches:
    return [launch_for(Operation.WHERE, result, mask, value, x)]


def _average_pool(
    result: Tensor, x: Tensor, sides: Any, strides: Any = (), padding: Any = (0,), *rest: Any
) -> Launches:
    has_divisor = len(rest) > 2 and rest[2] is not None
    if x.ndim != 4 or x.dtype not in FLOATS or any(padding) or has_divisor or len(sides) != 2 or len(strides) != 2:
        return None
    pixels, output = x.permute(0, 2, 3, 1), result.permute(0, 2, 3, 1)
    if pitch_of(pixels) is None or pitch_of(output) is None:
        return None
    return [Launch.of("average_pool", bindings.pooling(pixels, output, (*sides, *strides, 0, 0)))]


def _has_rows(x: Tensor, dim: int) -> bool:
    return x.ndim > 0 and dim % x.ndim == x.ndim - 1 and x.dtype == torch.float32 and pitch_of(x) is not None


def _maximum(result: Tensor, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Launches:
    if len(dims) != 1 or not _has_rows(x, dims[0]) or not result.is_contiguous():
        return None
    return [Launch.of("row_maximum", Rows.of(x, result.view(-1, 1)))]


def _top_k(result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Launches:
    if not (_has_rows(x, dim) and largest and is_sorted and all(part.is_contiguous() for part in result)):
        return None
    problem = Rows.of(x, result[0])
    problem.writes(indices=result[1])
    return [Launch.of("top_k", problem, workspace_bytes=16 * x.numel())]


def _pick_rows(result: Tensor, x: Tensor, dim: int, index: Tensor) -> Launches:
    """Gather whole rows: [B,S,C] and [B,K], expanded over C -> [B,K,C]."""
    takes_rows = x.ndim == 3 and dim == 1 and x.stride(2) == 1 and index.stride(2) == 0 and index.shape[2] == x.shape[2]
    if not (takes_rows and index.dtype == torch.int64 and index[..., 0].is_contiguous() and result.is_contiguous()):
        return None
    size = x.element_size()
    problem = Picking(*index.shape[:2], x.shape[2] * size, x.stride(0) * size, x.stride(1) * size)
    problem.reads(input=x, indices=index)
    problem.writes(output=result)
    return [Launch.of("pick_rows", problem)]


def _each(names: str, lowering: Callable[..., Launches]) -> dict[str, Callable[..., Launches]]:
    return dict.fromkeys(names.split(), lowering)


#: By the operator's name, with its overload if that is not the default.
_LOWERINGS = {
    **_each("clone _to_copy", _copy),
    **_each("copy_", _copy_into),
    **_each("zero_ fill_.Scalar zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full", _fill),
    **_each("cat", _concatenate),
    **_each("stack", _stack),
    **_each("repeat", _repeat),
    **_each("constant_pad_nd", _pad),
    **_each("upsample_nearest2d", _upsample),
    **_each("add.Tensor add_.Tensor", partial(_arithmetic, Operation.ADD)),
    **_each("sub.Tensor sub_.Tensor", partial(_arithmetic, Operation.SUBTRACT)),
    **_each("mul.Tensor mul_.Tensor", partial(_arithmetic, Operation.MULTIPLY)),
    **_each("div.Tensor div_.Tensor", partial(_arithmetic, Operation.DIVIDE)),
    **_each("addcmul addcmul_", partial(_arithmetic, Operation.MULTIPLY_ADD)),
    **_each("neg", partial(_arithmetic, Operation.NEGATE)),
    **_each("clamp clamp_ clamp_min", _clamp),
    **_each("relu relu_", partial(_clamp, low=0)),
    **_each("masked_fill.Scalar masked_fill_.Scalar", _masked_fill),
    **_each("avg_pool2d", _average_pool),
    **_each("amax", _maximum),
    **_each("topk", _top_k),
    **_each("gather", _pick_rows),
}


def lower(
    func: Any, args: Any, kwargs: dict[str, Any], result: Any, buffer_of: Callable[[Tensor], Buffer | None]
) -> list[Launch] | None:
    """Return the launches that stand in for an operator that has given this result, or None if there are none."""
    name = func.name().removeprefix("aten::")
    if name not in _LOWERINGS or not all(tensor.numel() for tensor in tensors_in(result)):
        return None
    if name == "gather":  # the kernel cannot raise, so it takes only indices that are known to fit
        indices = buffer_of(args[2])
        if kwargs or indices is None or indices.index_limit is None or indices.index_limit > args[0].shape[args[1]]:
            return None
    launches = _LOWERINGS[name](result, *args, **kwargs)
    if launches is None or any(launch is None for launch in launches):
        return None
    return list(filter(None, launches)) if _rounds_as_torch(native.library(), name.rstrip("_")) else None


@cache
def _rounds_as_torch(library: ctypes.CDLL, name: str) -> bool:
    """Tell whether the library's kernel matches this build of torch, where that depends on compiler or algorithm."""
    x = torch.arange(3 * 35 * 37, dtype=torch.float32, device="cpu").square().sin().view(3, 35, 37)
    pixels, ties = x[None].permute(0, 3, 1, 2), (x * 3).round().view(3, -1)
    examples: dict[str, list[Any]] = {
        "addcmul": [(*x,), (x[0].T, x[1].T.contiguous(), x[2, 0, :, None]), (*x.bfloat16(),)],
        "avg_pool2d": [(image, [3, 3], [2, 2], [0, 0], True) for image in (pixels, pixels.bfloat16())],
        "topk": [(ties, 4), (ties, 300)],
    }
    for args in examples.get(name, []):
        expected = getattr(aten, name).default(*args)
        actual = map_tensors(torch.zeros_like, expected)
        for launch in _LOWERINGS[name](actual, *args) or []:
            assert launch is not None
            launch.run()
        if not all(map(torch.equal, tensors_in(actual), tensors_in(expected))):
            return False
    return True
