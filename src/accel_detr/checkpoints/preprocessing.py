"""Reads a checkpoint's processor settings, and applies them on the device."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from accel_detr.common.autocast import without_autocast
from accel_detr.data.images import Picture, Source, read_picture
from accel_detr.data.resizing import Sizing
from accel_detr.errors import InputError
from accel_detr.models.families import FAMILIES

_RULES: dict[Any, tuple[str, str]] = {
    "edges": ("shortest_edge", "longest_edge"),
    "within": ("max_width", "max_height"),
    "exactly": ("width", "height"),
}


@dataclass(frozen=True)
class Preprocessing:
    sizing: Sizing
    resample: Image.Resampling
    #: For each channel: a level of 0 to 255 becomes level * gain + offset.
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    #: Whether shrinking averages over the pixels that it passes. RF-DETR's processor does not.
    antialias: bool = True

    @classmethod
    def of(cls, processor: Any, config: Any) -> "Preprocessing":
        processor = getattr(processor, "image_processor", processor)
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        mean, std = ([value] * 3 if isinstance(value, int | float) else value for value in (mean, std))
        return cls(
            _sizing(processor, config),
            Image.Resampling(int(processor.resample)),
            tuple(scale / deviation for deviation in std),
            tuple(-centre / deviation for centre, deviation in zip(mean, std, strict=True)),
            antialias=not type(processor).__name__.startswith("RfDetr"),
        )

    def read(self, source: Source) -> Picture:
        """A large JPEG is decoded at a fraction of its size, unless that would average what must stay sharp."""
        return read_picture(source, self.sizing.resized if self.antialias else None)


def _sizing(processor: Any, config: Any) -> Sizing:
    pads = FAMILIES[config.model_type].takes_mask
    backbone: Any = getattr(config, "backbone_config", None)
    # LW-DETR's `num_windows` counts all windows, and RF-DETR's those along one side.
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", None)
    multiple = 1 if pads else backbone.patch_size * windows if windows else 32
    if not processor.do_resize:
        return Sizing("unchanged", pads=pads, multiple=multiple)
    size = processor.size if isinstance(processor.size, dict) else vars(processor.size)
    for rule, (first, second) in _RULES.items():
        if size.get(first) and size.get(second):
            return Sizing(rule, size[first], size[second], pads, multiple)
    raise InputError(f"The processor's size is {size}. It needs one of these pairs: {list(_RULES.values())}.")


def with_sizing(processor: Any, sizing: Sizing) -> Any:
    size = dict(zip(_RULES[sizing.rule], (sizing.first, sizing.second), strict=True))
    return type(processor).from_dict(processor.to_dict() | {"do_resize": True, "size": size, "pad_size": None})


class Normaliser:
    def __init__(self, settings: Preprocessing, device: torch.device) -> None:
        self._gain, self._offset = torch.tensor([settings.gain, settings.offset], dtype=torch.float32).to(device)
        self._takes_mask = settings.sizing.pads

    def __call__(self, pixels: Tensor, sizes: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
        """[B,H,W,3] uint8 canvases -> model inputs. `sizes` [B,2] has the pictures' widths and heights, if padded."""
        batch, height, width, _ = pixels.shape
        with without_autocast(pixels.device):  # by whole rows, because a last dimension of 3 defeats vectorisation
            values = pixels.flatten(2).float().mul_(self._gain.repeat(width)).add_(self._offset.repeat(width))
        values = values.to(dtype).view(pixels.shape).permute(0, 3, 1, 2)
        if sizes is None:
            mask = torch.ones(batch, height, width, dtype=torch.bool, device=pixels.device)
        else:
            rows, columns = (torch.arange(side, device=pixels.device) for side in (height, width))
            mask = (rows[:, None] < sizes[:, 1, None, None]) & (columns < sizes[:, 0, None, None])
            values.masked_fill_(~mask[:, None], 0)
        return {"pixel_values": values, "pixel_mask": mask} if self._takes_mask else {"pixel_values": values}
