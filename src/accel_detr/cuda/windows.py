"""The variants of csrc/windows.cu: depthwise convolutions, pooling, and the epilogue of cuDNN's convolutions."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.cuda import driver, kernels, launching
from accel_detr.cuda.launching import TYPE_NAMES, WIDTH, Convolution, Layer, Program, Window
from accel_detr.cuda.nvrtc import Variant

#: A row of the window is held in registers.
LONGEST_SIDE = 7
_THREADS = 128

Reduction = Literal["Weighted", "Maximum", "Mean"]


@cache
def program_for(dtype: torch.dtype, side: int, reduction: Reduction) -> Program:
    shared = launching.macros(dtype, dtype, dtype, _THREADS)
    variant = Variant("windows.cu", (*shared, f"SIDE={side}", f"REDUCTION=k{reduction}"))
    kernel = kernels.Kernel(variant, ("convolve",), partial(_is_right, dtype, side, reduction))
    return launching.registered(Program(str(variant), kernel, _grid))


def epilogue_for(dtype: torch.dtype) -> Program:
    return program_for(dtype, 1, "Mean")


def usual_programs() -> list[Program]:
    """Return the programs that ResNets and HGNetV2 ask for, in fp32 and fp16."""
    windows: list[tuple[int, Reduction]] = [(1, "Mean"), (2, "Mean"), (2, "Maximum"), (3, "Maximum")]
    windows += [(3, "Weighted"), (5, "Weighted")]
    return [program_for(dtype, *window) for dtype in (torch.float16, torch.float32) for window in windows]


def _grid(problem: Convolution) -> tuple[int, int, int]:
    threads = problem.pixels * -(-problem.channels // WIDTH)
    return -(-threads // _THREADS), _THREADS, 0


def packed(weight: Tensor) -> Tensor:
    """Return depthwise weights [channels, 1, side, side] as the kernel reads them."""
    return weight[:, 0].permute(1, 2, 0).contiguous()


def max_pool(x: Tensor, window: Sequence[int], extra_padding: tuple[int, int], out: Tensor | None) -> Tensor | None:
    """Return `Backend.max_pool_padded`, or None if the kernel cannot take it."""
    return _pool("Maximum", x, window, extra_padding, out)


def average_pool(x: Tensor, side: int) -> Tensor | None:
    """Return `Backend.average_pool`, or None if the kernel cannot take it."""
    return _pool("Mean", x, (side, side, 0), (0, 0), None)


def _pool(
    reduction: Reduction, x: Tensor, window: Sequence[int], extra_padding: tuple[int, int], out: Tensor | None
) -> Tensor | None:
    side, stride, padding = window
    if x.ndim != 4 or x.dtype not in TYPE_NAMES or not 2 * padding <= side <= LONGEST_SIDE:
        return None
    sides = zip(x.shape[2:], extra_padding, strict=True)
    shape = (*x.shape[:2], *((length + extra + 2 * padding - side) // stride + 1 for length, extra in sides))
    program = program_for(x.dtype, side, reduction)
    suits = min(shape) > 0 and x.stride(1) == 1 and launching.is_addressable(x)
    if not (suits and kernels.is_usable(program.kernel, x.device)):
        return None
    if out is None or not launching.can_hold(out, shape, x.dtype):
        out = launching.new_map(shape, x.dtype, x.device)
    layer = Layer(window=Window(side, side, stride, stride, padding, padding, 1, 1, *extra_padding))
    return launching.run(program, layer, x, None, out)


def _is_right(dtype: torch.dtype, side: int, reduction: Reduction, module: driver.Module, device: torch.device) -> bool:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    x = draw(2, 8, 9, 12).permute(0, 3, 1, 2).to(dtype)
    weight, bias = draw(12, 1, side, side).to(dtype), draw(12).to(dtype)
    sums = {
        "Weighted": F.conv2d(x.float(), weight.float(), groups=12),
        "Maximum": F.max_pool2d(x.float(), side, 1),
        "Mean": F.avg_pool2d(x.float(), side, 1),
    }[reduction]
    expected = F.silu(sums + bias[:, None, None])
    y = launching.new_map(expected.shape, dtype, device)
    layer = Layer(packed(weight).to(device), bias.to(device), window=Window(side, side), activation="silu")
    launching.launch(module, _grid, layer, x.to(device), None, y)
    return torch.allclose(y.cpu().float(), expected, torch.finfo(dtype).eps, 1e-4)
