"""Registers csrc/deformable_attention.cu as the CUDA kernel of the deformable attention operator."""

import ctypes
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from accel_detr.common import torch_ops
from accel_detr.cuda import driver, kernels
from accel_detr.cuda.nvrtc import Variant
from accel_detr.errors import InputError
from accel_detr.reference import deformable as reference
from accel_detr.reference.placement import Placement, attend

VALUE_TYPES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_ENTRY_POINTS = (
    "forward",
    "forward_around",
    "backward_atomic",
    "backward_sorted",
    "link_sorted",
    "gather",
)
_THREADS, _MAX_LEVELS = 128, 32
_MAX_PIXELS = 2**27  # a level's width shares a word with four flags
_MAX_INDEX = 2**31 - 1  # of rows, links and slots. Offsets into tensors have 64 bits
_THREADS_THAT_FILL_A_GPU = 2**18

#: How the value's gradient is summed: by atomic adds, or along a list for each pixel, in sorted order.
Route = Literal["atomic", "sorted"]
_checked: dict[Hashable, kernels.Kernel] = {}
_Levels = ctypes.c_int32 * (4 * _MAX_LEVELS)


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("value", "locations", "weights", "upstream", "output")),
        *((name, ctypes.c_void_p) for name in ("grad_locations", "grad_weights", "sums")),
        *((name, ctypes.c_void_p) for name in ("links", "first_links", "slots", "order")),
        *((name, ctypes.c_void_p) for name in ("references", "offsets", "scores", "spread", "visible", "kept_weights")),
        *((name, ctypes.c_int32) for name in ("batch", "pixels", "heads", "channels", "queries", "points")),
        *((name, ctypes.c_int32) for name in ("slices", "discrete")),
        *((name, ctypes.c_int32) for name in ("reference_levels", "reference_size", "offset_stride", "score_stride")),
        ("scale", ctypes.c_float),
        ("levels", _Levels),
    )


def fits(value: Tensor, locations: Tensor, levels: int) -> bool:
    rows = locations.shape[0] * locations.shape[1] * locations.shape[2]
    return value.dtype in VALUE_TYPES and levels <= _MAX_LEVELS and value.shape[1] <= _MAX_PIXELS and rows <= _MAX_INDEX


def _layout(dtype: torch.dtype, channels: int) -> tuple[int, int]:
    """Return the number of channels for each thread, and of threads for each group."""
    width = 16 // dtype.itemsize
    if channels % width:
        return 1, 8
    return width, next((lanes for lanes in (2, 4) if channels <= lanes * width), 8)


@cache
def kernel_for(dtype: torch.dtype, channels: int) -> kernels.Kernel:
    width, lanes = _layout(dtype, channels)
    variant = Variant("deformable_attention.cu", (f"VALUE={VALUE_TYPES[dtype]}", f"WIDTH={width}", f"LANES={lanes}"))
    return kernels.Kernel(variant, _ENTRY_POINTS, partial(_is_right, dtype, 3 if width == 1 else width * lanes))


@lru_cache(maxsize=64)
def _level_table(sizes: tuple[int, ...], points: tuple[int, ...]) -> ctypes.Array[ctypes.c_int32]:
    table: list[int] = []
    first_pixel = end_point = 0
    for height, width, count in zip(sizes[0::2], sizes[1::2], points, strict=True):
        end_point += count
        table += [*((width, height) if height * width else (0, 0)), first_pixel, end_point]
        first_pixel += height * width
    return _Levels(*table)


def _team(rows: int, points: int, lanes: int) -> int:
    """Return how many threads share a row."""
    team = lanes
    while team < min(points, 32) and rows * team < _THREADS_THAT_FILL_A_GPU:
        team *= 2
    return team


@lru_cache(maxsize=256)
def _forward_problem(
    dtype: torch.dtype, shape: torch.Size, queries: int, sizes: tuple[int, ...], points: tuple[int, ...], discrete: bool
) -> tuple[bytes, int]:
    """Return the bytes of a `Problem` with all but its addresses filled in, and the number of blocks to launch."""
    problem = Problem(queries=queries, points=sum(points), discrete=discrete, levels=_level_table(sizes, points))
    problem.batch, problem.pixels, problem.heads, problem.channels = shape
    rows, lanes = shape[0] * queries * shape[2], _layout(dtype, shape[3])[1]
    team = _team(rows, problem.points, lanes)
    problem.slices = team // lanes
    return bytes(problem), -(-rows * team // _THREADS)


def _forward(
    module: driver.Module,
    value: Tensor,
    sizes: tuple[int, ...],
    locations: Tensor,
    weights: Tensor,
    points: tuple[int, ...],
    discrete: bool,
) -> Tensor:
    value = driver.aligned(value)
    locations, weights = driver.aligned(locations, torch.float32), driver.aligned(weights, torch.float32)
    shape, queries = value.shape, weights.shape[1]
    settings, blocks = _forward_problem(value.dtype, shape, queries, sizes, points, discrete)
    problem, output = Problem.from_buffer_copy(settings), value.new_empty(shape[0], queries, shape[2] * shape[3])
    problem.value, problem.output = value.data_ptr(), output.data_ptr()
    problem.locations, problem.weights = locations.data_ptr(), weights.data_ptr()
    module.launch("forward", blocks, _THREADS, problem)
    return output


def fits_around(value: Tensor, shapes: reference.Shapes, placement: Placement) -> bool:
    """Tell whether the `around` kernel can take these arguments.

    What it declines, the separate steps compute or refuse with their own errors.
    """
    references, offsets, scores, points, _, _, spread, visible = placement
    batch, queries, _, count = scores.shape
    if not (fits(value, offsets, len(shapes)) and value.dtype == offsets.dtype == scores.dtype and scores.numel()):
        return False
    return (
        offsets.shape == (batch, queries, value.shape[2], count, 2)
        and references.shape[:2] == (batch, queries)
        and references.shape[2:] in ((1, 2), (1, 4), (len(shapes), 2), (len(shapes), 4))
        and (len(points), sum(points)) == (len(shapes), count)
        and value.shape[:2] == (batch, sum([height * width for height, width in shapes]))
        and (spread is None or (spread.shape == (count,) and references.shape[3] == 4))
        and (visible is None or (visible.dtype, visible.shape) == (torch.bool, value.shape[:2]))
        and all(t is None or t.device == value.device for t in (references, offsets, scores, spread, visible))
    )


def _forward_around(
    module: driver.Module, value: Tensor, sizes: Sequence[int], placement: Placement, keeps_weights: bool
) -> tuple[Tensor, Tensor]:
    references, offsets, scores, points, discrete, scale, spread, visible = placement
    (batch, queries, *_), shape = scores.shape, value.shape
    settings, blocks = _forward_problem(value.dtype, shape, queries, tuple(sizes), tuple(points), discrete)
    problem, output = Problem.from_buffer_copy(settings), value.new_empty((batch, queries, shape[2] * shape[3]))
    weights = value.new_empty(scores.shape if keeps_weights else (0,), dtype=torch.float32)
    # These two may be columns of one product.
    offsets, scores = (t.reshape(batch * queries, -1) for t in (offsets, scores))
    offsets, scores = (t if t.stride(1) == 1 else t.contiguous() for t in (offsets, scores))
    tensors = {
        "value": driver.aligned(value),
        "references": references.float().contiguous(),
        "offsets": offsets,
        "scores": scores,
        "spread": None if spread is None else spread.float().contiguous(),
        "visible": None if visible is None else visible.contiguous(),
        "kept_weights": weights if keeps_weights else None,
        "output": output,
    }
    for name, tensor in tensors.items():
        if tensor is not None:
            setattr(problem, name, tensor.data_ptr())
    problem.reference_levels, problem.reference_size = references.shape[2:]
    problem.offset_stride, problem.score_stride, problem.scale = offsets.stride(0), scores.stride(0), scale
    module.launch("forward_around", blocks, _THREADS, problem)
    return output, weights


class Launcher:
    """Launches the forward and backward kernels of a loaded module, for one set of the operator's arguments."""

    def __init__(
        self,
        module: driver.Module,
        value: Tensor,
        sizes: Sequence[int],
        locations: Tensor,
        weights: Tensor,
        points: Sequence[int],
        discrete: bool,
    ) -> None:
        self._module = module
        self._value = driver.aligned(value)
        self._locations, self._weights = (driver.aligned(t, torch.float32) for t in (locations, weights))
        self._lanes = _layout(value.dtype, value.shape[3])[1]
        self._sizes, self._points, self._discrete = tuple(sizes), tuple(points), discrete

    def forward(self) -> Tensor:
        return _forward(
            self._module, self._value, self._sizes, self._locations, self._weights, self._points, self._discrete
        )

    def backward(self, grad_output: Tensor, route: Route) -> tuple[Tensor, Tensor, Tensor]:
        value = self._value
        tensors = {
            "upstream": driver.aligned(grad_output, value.dtype).view(*self._weights.shape[:3], value.shape[3]),
            "grad_locations": torch.empty_like(self._locations),
            "grad_weights": torch.empty_like(self._weights),
        }
        if route == "atomic":
            grad_value = value.new_zeros(value.shape, dtype=torch.float32)
            self._over_rows("backward_atomic", slice(None), sums=grad_value, **tensors)
        else:
            grad_value = value.new_empty(value.shape)
            # Sorting takes 100 bytes for each sample, so it goes image by image.
            for index in range(len(value)):
                images = slice(index, index + 1)
                own = {name: tensor[images] for name, tensor in tensors.items()}
                self._along_lists(images, output=grad_value[images], **own)
        return grad_value.to(value.dtype), tensors["grad_locations"], tensors["grad_weights"]

    def best_route(self) -> Route:
        return "sorted" if torch.are_deterministic_algorithms_enabled() else "atomic"

    def _along_lists(self, images: slice, **tensors: Tensor) -> None:
        corners, slots = 4 * self._weights[images].numel(), self._value[images].shape[:3].numel()
        if max(corners, slots) > _MAX_INDEX:
            raise InputError(
                f"deformable_attention: {corners // 4} samples of {slots} pixels and heads in one image are too many "
                "for the deterministic backward. Use a smaller image, or torch.use_deterministic_algorithms(False)."
            )
        integers = partial(self._value.new_empty, dtype=torch.int32)
        tensors |= {"links": integers(corners, 2), "first_links": integers(slots).fill_(-1), "slots": integers(corners)}
        self._over_rows("backward_sorted", images, **tensors)
        tensors["slots"], tensors["order"] = tensors["slots"].sort(stable=True)
        self._launch("link_sorted", corners, images, tensors)
        self._launch("gather", slots * self._lanes, images, tensors)

    def _over_rows(self, kernel: str, images: slice, **tensors: Tensor) -> None:
        rows = self._weights[images].shape[:3].numel()
        team = _team(rows, self._weights.shape[3], self._lanes)
        self._launch(kernel, rows * team, images, tensors, slices=team // self._lanes)

    def _launch(self, kernel: str, threads: int, images: slice, tensors: dict[str, Tensor], slices: int = 1) -> None:
        tensors = tensors | {"value": self._value, "locations": self._locations, "weights": self._weights}
        if images != slice(None):
            tensors |= {name: tensors[name][images] for name in ("value", "locations", "weights")}
        problem = Problem(**{name: tensor.data_ptr() for name, tensor in tensors.items()})
        problem.discrete, problem.levels = self._discrete, _level_table(self._sizes, self._points)
        problem.batch, problem.pixels, problem.heads, problem.channels = tensors["value"].shape
        problem.queries, problem.points, problem.slices = self._weights.shape[1], self._weights.shape[3], slices
        self._module.launch(kernel, -(-threads // _THREADS), _THREADS, problem)


def _is_right(dtype: torch.dtype, channels: int, module: driver.Module, device: torch.device) -> bool:
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    shapes, points, grid = [(4, 8), (2, 2)], [6, 5], (2, 5, 3, 11)
    # Odd multiples of 1/64 lie on no pixel's centre or edge, where rounding would decide the result.
    locations = ((48 * draw(*grid, 2)).floor() * 2 - 15) / 64
    value, weights, upstream = draw(2, 36, 3, channels).to(dtype), draw(*grid), draw(2, 5, 3 * channels).to(dtype)
    for discrete in (False, True):
        exact = [tensor.double().requires_grad_() for tensor in (value, locations, weights)]
        output = reference.deformable_attention(exact[0], shapes, exact[1], exact[2], points, discrete)
        gradients = torch.autograd.grad(output, exact, upstream.double(), materialize_grads=True)
        inputs = (value.to(device), [4, 8, 2, 2], locations.to(device), weights.to(device))
        launcher = Launcher(module, *inputs, points, discrete)
        pairs = [(launcher.forward(), output)]
        for route in ("atomic", "sorted"):
            pairs += zip(launcher.backward(upstream.to(device), route), gradients, strict=True)
        # On a grid, and with steps that keep to it, for the same reason.
        offsets, scores = ((8 * draw(*grid, 2)).floor() - 4).to(dtype), (4 * draw(*grid)).to(dtype)
        centres = locations[:, :, :2, 0]
        references = torch.cat([centres, torch.full_like(centres, 0.5)], -1)[:, :, :1] if discrete else centres
        spread = 1 / (1 + torch.arange(11, device="cpu") % 2) if discrete else None
        around = Placement(references, offsets, scores, points, discrete, 0.25, spread, draw(2, 36) < 0.7)
        there = Placement(*(part.to(device) if isinstance(part, Tensor) else part for part in around))  # type: ignore[arg-type]
        results = _forward_around(module, inputs[0], inputs[1], there, True)
        pairs += zip(results, attend(value.double(), shapes, around), strict=True)
        for actual, expected in pairs:
            if not torch.allclose(actual.cpu().double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=1e-3):
                return False
    return True


def bind(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> Launcher:
    reference.check_arguments(value, list(zip(sizes[0::2], sizes[1::2], strict=True)), locations, weights, points)
    if not fits(value, locations, len(points)):
        raise InputError(
            f"The CUDA kernel cannot take a {value.dtype} value of shape {list(value.shape)} in {len(points)} levels. "
            "Call accel_detr.ops.deformable_attention, which can."
        )
    module = kernels.module(kernel_for(value.dtype, value.shape[3]), value.device)
    return Launcher(module, value, sizes, locations, weights, points, discrete)


def forward(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> Tensor:
    """Run the forward kernel.

    Training calls this from Python in every layer, so arguments of a kind that has passed are not checked again.
    """
    sizes, points, device = tuple(sizes), tuple(points), value.device
    types = value.dtype, locations.dtype, weights.dtype
    kind = (value.shape, locations.shape, weights.shape, types, sizes, points)
    kernel = _checked.get(kind)
    if kernel is None or not device == locations.device == weights.device:
        bind(value, sizes, locations, weights, points, discrete)
        if len(_checked) > 256:
            _checked.clear()
        kernel = _checked[kind] = kernel_for(value.dtype, value.shape[3])
    return _forward(kernels.module(kernel, device), value, sizes, locations, weights, points, discrete)


def backward(
    grad_output: Tensor,
    value: Tensor,
    sizes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if grad_output.device != value.device:
        raise InputError(f"deformable_attention: the gradient is on {grad_output.device}, but value on {value.device}.")
    launcher = bind(value, sizes, locations, weights, points, discrete)
    grad_value, grad_locations, grad_weights = launcher.backward(grad_output, launcher.best_route())
    return grad_value, grad_locations.to(locations.dtype), grad_weights.to(weights.dtype)


def _around(value: Tensor, sizes: Sequence[int], keeps_weights: bool, *placement: Any) -> tuple[Tensor, Tensor]:
    module = kernels.module(kernel_for(value.dtype, value.shape[3]), value.device)
    return _forward_around(module, value, sizes, Placement(*placement), keeps_weights)


def _around_shapes(value: Tensor, sizes: Any, keeps_weights: bool, *placement: Any) -> tuple[Tensor, Tensor]:
    grid = Placement(*placement).scores.shape
    weights = value.new_empty(grid if keeps_weights else (0,), dtype=torch.float32)
    return value.new_empty(*grid[:2], value.shape[2] * value.shape[3]), weights


torch_ops.register_deformable_attention("cuda", forward, backward)
_library = torch.library.Library("accel_detr", "FRAGMENT")
_library.define(
    "deformable_attention_around(Tensor value, int[] sizes, bool keeps_weights, Tensor references, Tensor offsets, "
    "Tensor scores, int[] points, bool discrete, float scale, Tensor? spread, Tensor? visible) -> (Tensor, Tensor)"
)
_library.impl("deformable_attention_around", _around, "CompositeExplicitAutograd")
torch.library.register_fake("accel_detr::deformable_attention_around", _around_shapes, lib=_library)
#: For inference, on arguments that `fits_around` has passed.
around = torch.ops.accel_detr.deformable_attention_around.default
