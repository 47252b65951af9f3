"""Mirrors the structs of csrc/ in which the kernels are asked to do something."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_detr.cpu.native import fields

#: What the operators' `window` lists.
WINDOW = ("taps_y", "taps_x", "stride_y", "stride_x", "pad_y", "pad_x", "dilation_y", "dilation_x", "depth")
_FEWEST_ZEROS = 16  # in floats: room for a pixel of few channels that was packed for int8

_zeros_by_count: dict[int, Any] = {}


def _zeros(count: int) -> int:
    """Return the address of `count` float zeros.

    They are never replaced or freed, since another thread's kernel may be reading them.
    """
    return ctypes.addressof(_zeros_by_count.get(count) or _zeros_by_count.setdefault(count, (ctypes.c_float * count)()))


def pitch_of(tensor: Tensor) -> int | None:
    """Return the distance between the rows of a [...,C] tensor, or None unless they are whole and evenly spaced."""
    if tensor.is_contiguous():
        return tensor.shape[-1]
    *outer, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    outer = [(length, stride) for length, stride in outer if length > 1]
    if not outer or (step != 1 and width > 1):
        return None
    is_even = all(stride == length * inner for (_, stride), (length, inner) in itertools.pairwise(outer))
    return outer[-1][1] if is_even and outer[-1][1] >= width else None


def as_rows(tensor: Tensor) -> Tensor:
    """Return a [...,C] tensor as the kernels can read it: itself, or a contiguous copy."""
    return tensor.contiguous() if pitch_of(tensor) is None else tensor


class Operand(NamedTuple):
    #: Where the tensor's address lies in the problem.
    field: int
    tensor: Tensor
    is_written: bool


class Numbers(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *fields(ctypes.c_int64, "is_bf16 pitch"))

    @classmethod
    def of(cls, tensor: Tensor) -> "Numbers":
        return cls(tensor.data_ptr(), tensor.dtype == torch.bfloat16, pitch_of(tensor))


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *fields(ctypes.c_int64, "batch_stride head_stride row_stride"))

    @classmethod
    def of(cls, tensor: Tensor) -> "Heads":
        return cls(tensor.data_ptr(), *tensor.stride()[:3])


class Problem(ctypes.Structure):
    """A kernel's struct. It keeps the tensors that it points to alive, and lists them for a graph."""

    @cached_property
    def operands(self) -> list[Operand]:
        return []

    def reads(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                self._point(name, tensor, is_written=False)

    def writes(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self._point(name, tensor, is_written=True)

    def _point(self, name: str, tensor: Tensor, is_written: bool) -> None:
        kind, offset = _field(type(self), name)
        setattr(self, name, tensor.data_ptr() if kind is ctypes.c_void_p else kind.of(tensor))
        self.operands.append(Operand(offset, tensor, is_written))


@cache
def _field(struct: Any, name: str) -> tuple[Any, int]:
    return dict(struct._fields_)[name], getattr(struct, name).offset


class Epilogue(NamedTuple):
    """What follows a convolution's sums. It goes through torch's dispatcher as a list of floats."""

    #: One of `bindings.ACTIVATION_CODES`.
    activation: float = 0
    #: 1 if the residual is added after the shift, and not before the activation.
    adds_last: float = 0
    scale: float = 1
    shift: float = 0


NO_EPILOGUE = Epilogue()


class Convolution(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "batch height width channels out_height out_width out_channels"),
        *fields(ctypes.c_int64, f"{' '.join(WINDOW)} activation adds_last"),
        *fields(ctypes.c_float, "scale shift"),
        *fields(Numbers, "input residual output"),
        *fields(ctypes.c_void_p, "weights bias gains centre zeros"),
    )

    @classmethod
    def of(
        cls, x: Tensor, output: Tensor, window: Sequence[int], epilogue: Sequence[float] = NO_EPILOGUE
    ) -> "Convolution":
        """Describe a convolution of `x` to `output`, which are [B,H,W,C], or for a linear layer [...,C]."""
        problem = cls.from_buffer_copy(_sizes(x.shape, output.shape, tuple(window), tuple(epilogue)))
        problem.reads(input=x)
        problem.writes(output=output)
        return problem


@lru_cache(maxsize=1024)
def _sizes(x: Sequence[int], output: Sequence[int], window: Sequence[int], epilogue: Sequence[float]) -> Convolution:
    activation, adds_last, scale, shift = epilogue
    problem = Convolution(**dict(zip(WINDOW, window, strict=True)))
    problem.activation, problem.adds_last, problem.scale, problem.shift = int(activation), int(adds_last), scale, shift
    x, output = (shape if len(shape) == 4 else (1, 1, math.prod(shape[:-1]), shape[-1]) for shape in (x, output))
    problem.batch, problem.height, problem.width, problem.channels = x
    _, problem.out_height, problem.out_width, problem.out_channels = output
    problem.zeros = _zeros(max(problem.depth, _FEWEST_ZEROS))
    return problem


class Attention(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "batch heads queries keys depth width"),
        *fields(Heads, "query key value mask"),
        ("output", ctypes.c_void_p),
        ("scale", ctypes.c_float),
    )


class Norm(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "rows width"),
        *fields(Numbers, "input residual gates output"),
        *fields(ctypes.c_void_p, "gain shift"),
        *fields(ctypes.c_float, "eps limit"),
    )


class Centring(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "tokens depth columns"),
        ("input", Numbers),
        *fields(ctypes.c_void_p, "weights bias centre result"),
    )


class Image(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "batch channels height width left right"),
        *fields(ctypes.c_int64, "image_stride channel_stride row_stride pixel_stride"),
        ("input", ctypes.c_void_p),
        ("output", Numbers),
    )


class Rows(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "rows width kept"),
        *fields(Numbers, "input output"),
        ("indices", ctypes.c_void_p),
    )

    @classmethod
    def of(cls, x: Tensor, output: Tensor) -> "Rows":
        problem = cls(x.numel() // x.shape[-1], x.shape[-1], output.shape[-1])
        problem.reads(input=x)
        problem.writes(output=output)
        return problem


class Picking(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "batch kept row_bytes image_stride row_stride"),
        *fields(ctypes.c_void_p, "input indices output"),
    )


class Placement(Problem):
    _fields_ = (
        *fields(ctypes.c_int64, "rows heads points reference_size reference_pitch"),
        *fields(ctypes.c_void_p, "reference_of pixel_steps references spread"),
        *fields(Numbers, "offsets scores"),
        *fields(ctypes.c_void_p, "locations weights"),
        ("scale", ctypes.c_float),
    )
