"""The variants of csrc/products.cu, and which of them are worth timing for a product."""

import math
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.cuda import driver, kernels, launching
from accel_detr.cuda.launching import Convolution, Layer, Program, Window
from accel_detr.cuda.nvrtc import Variant

_LINE_BYTES, _CHUNK_BYTES, _FEWEST_WARPS = 128, 16, 4
#: With fewer channels, as an image has, the taps follow each other without padding.
FEW_CHANNELS = 8
#: Of those that multiply in groups, and of the others.
_TILES_TIMED = 3


class Tile(NamedTuple):
    """What one block computes. csrc/products.cu explains the fields."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    in_groups: bool = False

    @property
    def warps(self) -> int:
        return max(_FEWEST_WARPS, self.warps_down * self.warps_across)

    def blocks(self, pixels: int, out_channels: int) -> int:
        return -(-pixels // self.rows) * -(-out_channels // self.columns)

    def shared_bytes(self, steps: int) -> int:
        warps_deep = self.warps // (self.warps_down * self.warps_across)
        sums = 4 * warps_deep * self.rows * (self.columns + 8)
        return max(sums, min(steps, self.stages) * (self.rows + self.columns) * _LINE_BYTES)


TILES = (
    Tile(32, 32, 1, 1, 6),
    Tile(64, 32, 2, 1, 4),
    Tile(64, 64, 2, 2, 4),
    Tile(128, 32, 4, 1, 3),
    Tile(128, 64, 2, 2, 3),
    Tile(128, 128, 2, 2, 3),
    Tile(64, 32, 4, 1, 6, in_groups=True),
    Tile(64, 64, 4, 1, 6, in_groups=True),
    Tile(128, 64, 8, 1, 4, in_groups=True),
    Tile(128, 128, 8, 1, 3, in_groups=True),
    Tile(128, 256, 8, 1, 4, in_groups=True),
)


class Kind(NamedTuple):
    """The types of a product, and how it reads its input."""

    element: torch.dtype
    output: torch.dtype
    #: Whether the input is read one number at a time, which suits any layout.
    gathers: bool = False
    #: Whether fp32 is multiplied in three parts, and not rounded to TF32.
    splits: bool = False

    @classmethod
    def of_convolution(cls, element: torch.dtype, gathers: bool, allows_tf32: bool) -> "Kind":
        return cls(element, element, gathers, element == torch.float32 and not allows_tf32)


def _chunk(dtype: torch.dtype) -> int:
    return _CHUNK_BYTES // dtype.itemsize


def must_be_gathered(x: Tensor) -> bool:
    """Tell whether the map's pixels cannot be read 16 bytes at a time."""
    image_stride, channel_stride, row_stride, stride = x.stride()
    are_strides_whole = math.gcd(image_stride, row_stride, stride) % _chunk(x.dtype) == 0
    return not (x.shape[1] >= FEW_CHANNELS and channel_stride == 1 and are_strides_whole and driver.is_aligned(x))


def packed(weight: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Return weights [out, in, height, width] as the kernel reads them, and the window that describes them.

    Channels-last weights with inputs in eights are not copied.
    """
    outputs, channels = weight.shape[:2]
    taps = weight.permute(0, 2, 3, 1)
    if channels >= FEW_CHANNELS and channels % _chunk(weight.dtype):
        taps = F.pad(taps, (0, -channels % _chunk(weight.dtype)))
    rows = taps.reshape(outputs, -1)
    if rows.shape[1] % _chunk(weight.dtype):
        rows = F.pad(rows, (0, -rows.shape[1] % _chunk(weight.dtype)))
    return driver.aligned(rows), window._replace(tap_depth=taps.shape[-1], weight_stride=rows.shape[1])


def candidates(kind: Kind, pixels: int, out_channels: int, device: torch.device) -> list[Program]:
    """Return the programs that may be the fastest for a product of this size, and that work on the device."""
    tiles = [tile for tile in _tiles_for(kind, device) if tile.columns < 2 * max(out_channels, 32)]
    # Large tiles read the least, but there must be enough of them to fill the GPU.
    enough = 2 * torch.cuda.get_device_properties(device).multi_processor_count
    tiles.sort(key=lambda tile: abs(math.log(tile.blocks(pixels, out_channels) / enough)))
    in_groups = [tile for tile in tiles if tile.in_groups]
    in_warps = [tile for tile in tiles if not tile.in_groups]
    programs = [program_for(kind, tile) for tile in in_groups[:_TILES_TIMED] + in_warps[:_TILES_TIMED]]
    return [program for program in programs if kernels.is_usable(program.kernel, device)]


def usual_programs(device: torch.device) -> list[Program]:
    """Return the programs that models in fp32 and fp16 may ask for, under torch's default settings."""
    half, full = torch.float16, torch.float32
    kinds = [Kind(dtype, dtype, gathers) for dtype in (half, full) for gathers in (False, True)]
    kinds += [Kind(half, full), Kind(full, full, splits=True)]
    return [program_for(kind, tile) for kind in kinds for tile in _tiles_for(kind, device)]


def _tiles_for(kind: Kind, device: torch.device) -> list[Tile]:
    return [tile for tile in TILES if can_run(kind, tile) and suits_gpu(kind, tile, device)]


def suits_gpu(kind: Kind, tile: Tile, device: torch.device) -> bool:
    """Tell whether the GPU has the instructions and the shared memory for this tile."""
    if not has_tensor_cores(kind, device) or (tile.in_groups and torch.cuda.get_device_capability(device) != (9, 0)):
        return False
    return tile.shared_bytes(tile.stages) <= driver.most_shared_bytes(driver.index_of(device))


def has_tensor_cores(kind: Kind, device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= ((7, 5) if kind.element == torch.float16 else (8, 0))


def can_run(kind: Kind, tile: Tile) -> bool:
    """Tell whether this tile takes the types, and a thread has the registers for it."""
    if tile.in_groups:
        return kind.element != torch.float32 and not kind.gathers
    if kind.splits:
        return tile.rows * tile.columns <= 64 * 64
    return tile.columns <= 64 or not kind.gathers


@cache
def program_for(kind: Kind, tile: Tile) -> Program:
    shared = launching.macros(kind.element, kind.element, kind.output, 32 * tile.warps)
    settings = {"gathers": kind.gathers, "splits": kind.splits, **tile._asdict()}
    variant = Variant("products.cu", (*shared, *(f"{name.upper()}={int(value)}" for name, value in settings.items())))
    step = _LINE_BYTES // kind.element.itemsize

    def grid(problem: Convolution) -> tuple[int, int, int]:
        steps = -(-problem.weight_stride // step)
        return tile.blocks(problem.pixels, problem.out_channels), 32 * tile.warps, tile.shared_bytes(steps)

    kernel = kernels.Kernel(variant, ("convolve",), partial(_is_right, kind, grid), tile.shared_bytes(tile.stages))
    return launching.registered(Program(str(variant), kernel, grid))


def _is_right(kind: Kind, grid: launching.Grid, module: driver.Module, device: torch.device) -> bool:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    x = draw(1, 5, 7, 16).permute(0, 3, 1, 2).to(kind.element)
    weight, bias = draw(21, 16, 3, 3).to(kind.element), draw(21).to(kind.element)
    expected = F.conv2d(x.float(), weight.float(), bias.float(), padding=1)
    rows, window = packed(weight, Window(3, 3, padding_y=1, padding_x=1))
    y = launching.new_map(expected.shape, kind.output, device)
    layer = Layer(rows.to(device), bias.to(device), window=window)
    launching.launch(module, grid, layer, x.to(device), None, y)
    return bool((y.cpu() - expected).norm() < 0.01 * expected.norm())
