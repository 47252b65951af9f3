"""Launches the kernels of csrc/products.cu, windows.cu and images.cu, which all take one `Convolution`."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_detr.common.watchers import is_dispatch_watched
from accel_detr.cuda import driver, kernels
from accel_detr.reference.convolution import Activation

#: The channels that a thread moves at once.
WIDTH = 8
TYPE_NAMES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_ACTIVATIONS: dict[str | None, int] = {None: 0, "relu": 1, "silu": 2, "gelu": 3}
#: Offsets are 32-bit integers, and those of padding lie a little outside the tensor.
MOST_ELEMENTS = 2**30
_INTEGERS = (
    "pixels out_height out_width out_channels y_stride residual_stride "
    "height width channels image_stride row_stride pixel_stride channel_stride "
    "taps_y taps_x stride_y stride_x padding_y padding_x dilation_y dilation_x extra_y extra_x "
    "tap_depth weight_stride activation adds_last"
)


class Convolution(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weight", "bias", "gain", "shift", "residual", "y")),
        *((name, ctypes.c_int32) for name in _INTEGERS.split()),
    )


#: Gives the number of blocks for a problem, and the threads and the bytes of shared memory of each.
Grid = Callable[[Convolution], tuple[int, int, int]]


class Window(NamedTuple):
    taps_y: int = 1
    taps_x: int = 1
    stride_y: int = 1
    stride_x: int = 1
    padding_y: int = 0
    padding_x: int = 0
    dilation_y: int = 1
    dilation_x: int = 1
    #: The rows of zeros below the input, and the columns on its right.
    extra_y: int = 0
    extra_x: int = 0
    #: The elements of each tap in a product's weights, and of each output channel.
    tap_depth: int = 0
    weight_stride: int = 0


class Layer(NamedTuple):
    """What stays the same from call to call. The result is `activation(sum + bias) * gain + shift`."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    #: fp32 [out_channels]. A shift needs a gain.
    gain: Tensor | None = None
    shift: Tensor | None = None
    window: Sequence[int] = Window()
    activation: Activation | None = None
    #: Whether a residual is added to that result, and not before the activation.
    adds_last: bool = False


class Program(NamedTuple):
    """A variant of a kernel, and how it is launched."""

    name: str
    kernel: kernels.Kernel
    grid: Grid


_programs: dict[str, Program] = {}


def registered(program: Program) -> Program:
    """Return the program, which the operator can now find by its name."""
    _programs[program.name] = program
    return program


def macros(element: torch.dtype, input: torch.dtype, output: torch.dtype, threads: int) -> tuple[str, ...]:
    """Return the macros that csrc/convolution.cuh needs."""
    types = {"ELEMENT": element, "INPUT": input, "OUTPUT": output}
    return (*(f"{name}={TYPE_NAMES[dtype]}" for name, dtype in types.items()), f"THREADS={threads}")


def is_addressable(x: Tensor) -> bool:
    """Tell whether a map is not empty, and small enough for the kernels' offsets."""
    return 0 < x.numel() <= MOST_ELEMENTS and max(map(operator.mul, x.shape, x.stride())) <= MOST_ELEMENTS


def pixel_stride(x: Tensor) -> int | None:
    """Return the distance between the pixels of a map [B,C,H,W] that is a matrix [pixels, channels], or None."""
    batch, channels, height, width = x.shape
    image_stride, channel_stride, row_stride, stride = x.stride()
    if width == 1:
        stride = row_stride if height > 1 else image_stride
    are_rows_even = height == 1 or row_stride == width * stride
    are_images_even = batch == 1 or image_stride == height * width * stride
    return stride if are_rows_even and are_images_even and (channels == 1 or channel_stride == 1) else None


def as_matrix(x: Tensor) -> Tensor:
    """Return the map, or a channels-last copy of it if it has no `pixel_stride`."""
    return x if pixel_stride(x) is not None else x.contiguous(memory_format=torch.channels_last)


def new_map(shape: Sequence[int], dtype: torch.dtype, device: torch.device, aligns_pixels: bool = False) -> Tensor:
    """Return a channels-last map. With `aligns_pixels`, each pixel starts on 16 bytes, if need be after a gap."""
    batch, channels, height, width = shape
    if aligns_pixels and channels % WIDTH:
        return new_map((batch, channels + -channels % WIDTH, height, width), dtype, device)[:, :channels]
    strides = (height * width * channels, 1, width * channels, channels)
    return torch.empty_strided(tuple(shape), strides, dtype=dtype, device=device)


def can_hold(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Tell whether the kernels can write a result of this shape and type to `out`."""
    if out is None or out.shape != shape or out.dtype != dtype:
        return False
    return pixel_stride(out) is not None and is_addressable(out)


def run(program: Program, layer: Layer, x: Tensor, residual: Tensor | None, y: Tensor) -> Tensor:
    """Fill `y` and return it. It and `residual` must have one shape and type, and each a `pixel_stride`."""
    if is_dispatch_watched():  # profilers, fake tensors and recorders see only operators
        _operator(y, x, residual, program.name, *layer)
    else:
        launch(kernels.module(program.kernel, x.device), program.grid, layer, x, residual, y)
    return y


def launch(module: driver.Module, grid: Grid, layer: Layer, x: Tensor, residual: Tensor | None, y: Tensor) -> None:
    argument = _argument(layer, x, residual, y)
    blocks, threads, shared_bytes = grid(argument)
    module.launch("convolve", blocks, threads, argument, shared_bytes, overlaps=True)


class Repeatable:
    """A launch without a residual that is worked out once, for any `x` and `y` that lie in memory as these do."""

    def __init__(self, program: Program, layer: Layer, x: Tensor, y: Tensor) -> None:
        self._module, self._argument = kernels.module(program.kernel, x.device), _argument(layer, x, None, y)
        self._blocks, self._threads, self._shared_bytes = program.grid(self._argument)

    def __call__(self, x: Tensor, y: Tensor) -> None:
        argument = Convolution.from_buffer_copy(self._argument)  # other threads may be here too
        argument.x, argument.y = x.data_ptr(), y.data_ptr()
        self._module.launch("convolve", self._blocks, self._threads, argument, self._shared_bytes, overlaps=True)


def _argument(layer: Layer, x: Tensor, residual: Tensor | None, y: Tensor) -> Convolution:
    tensors = (x, layer.weight, layer.bias, layer.gain, layer.shift, residual, y)
    batch, out_channels, out_height, out_width = y.shape
    _, channels, height, width = x.shape
    image_stride, channel_stride, row_stride, stride = x.stride()
    return Convolution(
        *[None if tensor is None else tensor.data_ptr() for tensor in tensors],
        *(batch * out_height * out_width, out_height, out_width, out_channels),
        *(pixel_stride(y), 0 if residual is None else pixel_stride(residual)),
        *(height, width, channels, image_stride, row_stride, stride, channel_stride),
        *layer.window,
        *(_ACTIVATIONS[layer.activation], layer.adds_last),
    )


def _convolve(y: Tensor, x: Tensor, residual: Tensor | None, name: str, *layer: Any) -> None:
    program = _programs[name]
    launch(kernels.module(program.kernel, x.device), program.grid, Layer(*layer), x, residual, y)


_library = torch.library.Library("accel_detr_cuda", "FRAGMENT")
_library.define(
    "convolve(Tensor(a!) y, Tensor x, Tensor? residual, str program, Tensor? weight, Tensor? bias, Tensor? gain, "
    "Tensor? shift, int[] window, str? activation, bool adds_last) -> ()"
)
_library.impl("convolve", _convolve, "CompositeExplicitAutograd")
torch.library.register_fake("accel_detr_cuda::convolve", lambda *_: None, lib=_library)
_operator = torch.ops.accel_detr_cuda.convolve.default
