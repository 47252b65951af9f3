"""Launches csrc/images.cu, which lays an image out so that a row of a convolution's window is one tap.

With three channels, the taps would otherwise be too short for the 16 bytes that a product reads at once.
"""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.cuda import driver, kernels, launching
from accel_detr.cuda.launching import Convolution, Layer, Program, Window
from accel_detr.cuda.nvrtc import Variant

_CHANNELS, _THREADS = 4, 256


def suits(weight: Tensor, window: Window) -> bool:
    """Tell whether the convolution reads an image, and each row of its windows would start on 16 bytes."""
    return weight.shape[1] <= _CHANNELS and window.taps_x > 1 and window.dilation_x == 1 and window.stride_x % 2 == 0


def by_rows(weight: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Return the weights and the window of the same convolution over `rows_of` its input."""
    taps = F.pad(weight.permute(0, 2, 3, 1), (0, _CHANNELS - weight.shape[1]))
    rows = taps.flatten(2).transpose(1, 2)[..., None]
    return rows, window._replace(taps_x=1, stride_x=1, padding_x=0, extra_x=0)


def rows_of(x: Tensor, window: Window, out_width: int, dtype: torch.dtype) -> Tensor:
    """Return a map with a pixel for each place of the window along a line, and the row there as its channels."""
    batch, _, height, _ = x.shape
    copy = launching.new_map(copy_shape(x, window, out_width), dtype, x.device)
    launching.run(program_for(x.dtype, dtype), Layer(window=Window(padding_x=window.padding_x)), x, None, copy)
    strides = (*copy.stride()[:3], _CHANNELS * window.stride_x)
    return copy.as_strided((batch, _CHANNELS * window.taps_x, height, out_width), strides)


def copy_shape(x: Tensor, window: Window, out_width: int) -> tuple[int, ...]:
    width = (out_width - 1) * window.stride_x + window.taps_x
    return len(x), _CHANNELS, x.shape[2], width + width % 2


@cache
def program_for(given: torch.dtype, wanted: torch.dtype) -> Program:
    variant = Variant("images.cu", launching.macros(wanted, given, wanted, _THREADS))
    kernel = kernels.Kernel(variant, ("convolve",), partial(_is_right, given, wanted))
    return launching.registered(Program(str(variant), kernel, _grid))


def _grid(problem: Convolution) -> tuple[int, int, int]:
    return -(-problem.pixels // _THREADS), _THREADS, 0


def _is_right(given: torch.dtype, wanted: torch.dtype, module: driver.Module, device: torch.device) -> bool:
    x = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0), dtype=given, device="cpu")
    expected = F.pad(x, (2, 1, 0, 0, 0, 1)).to(wanted)
    y = launching.new_map(expected.shape, wanted, device)
    launching.launch(module, _grid, Layer(window=Window(padding_x=2)), x.to(device), None, y)
    return torch.equal(y.cpu(), expected)
