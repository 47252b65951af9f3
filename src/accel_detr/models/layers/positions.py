"""Position embeddings: worked out in fp32, and only for the feature maps that use them."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import compute_dtype, widen, widened, without_autocast
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.engine.overrides import Override
from accel_detr.engine.shape_cache import constant
from accel_detr.models.layers.sines import grid_sines


def _described(features: Tensor, *rest: Any) -> list[Any]:
    return [features.shape, features.device, features.dtype, *rest]


class SinePositions(Override):
    """Computes sine position embeddings in at least fp32, and rounds once, at the end.

    Stock accumulates pixel positions in the activations' dtype.
    """

    summary = "position embeddings computed in fp32"
    shows_stock_signature = True

    normalize: bool

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):  # (features, mask): only the features' shape and type are read
            features, *rest = args
            device, dtype = features.device, features.dtype
            rest = [self._countable(mask, widened(dtype)) if isinstance(mask, Tensor) else mask for mask in rest]
            args = (features.new_zeros((), dtype=widened(dtype)).expand(features.shape), *rest)
        elif "dtype" in kwargs:
            device, dtype = torch.device(kwargs["device"]), kwargs["dtype"]
            kwargs["dtype"] = widened(dtype)
        else:  # (shape, device, dtype, mask)
            shape, device, dtype, *rest = args
            args = (shape, device, widened(dtype), *rest)
        with without_autocast(device):
            embedding = super().forward(*args, **kwargs)
        return embedding.to(compute_dtype(device, dtype))

    def _countable(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        return mask.to(dtype)  # Gaudi has no cumsum of booleans


class UnpaddedSinePositions(SinePositions):
    """Mask2Former's position embeddings, which inference makes once for each shape, since it has no padding.

    Stock's own cache, of one entry, would hand out a graph's memory.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not gate.allows(FastPath.SHORTCUT, self) or kwargs.keys() - {"mask"}:
            return super().forward(*args, **kwargs)
        embed = partial(super().forward, *args, **kwargs)
        given = [*args, *kwargs.values()]
        shape, device, dtype, *mask = _described(*given) if isinstance(given[0], Tensor) else given
        if any(value is not None for value in mask):
            return embed()
        return constant(self, (id(self), *shape, dtype), torch.device(device), embed)

    def _countable(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        return mask  # stock inverts it first


def is_plain_sine(embedding: Any) -> bool:
    """Tell whether `sines.grid_of` may stand in for calls of this embedding."""
    return isinstance(embedding, SinePositions) and embedding.normalize and gate.allows(FastPath.SHORTCUT, embedding)


class LastStagePositions(Override):
    """A backbone wrapper for models that attend to the last stage only. Stock embeds all four."""

    summary = "backbones that embed positions for the last stage only"

    conv_encoder: torch.nn.Module
    position_embedding: torch.nn.Module

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor) -> tuple[list[Any], list[Tensor | None]]:
        stages = self.conv_encoder(pixel_values, pixel_mask)
        features, mask = stages[-1]
        return stages, [*[None] * (len(stages) - 1), self.position_embedding(features, mask).to(features.dtype)]


class TextPositions(Override):
    """A Grounding DINO encoder layer that embeds text positions in at least fp32, then casts to the text's dtype.

    In transformers 4.55, the fp32 embedding promotes half-precision text; in 5.x, it rounds its input.
    """

    def get_text_position_embeddings(self, text_features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with without_autocast(text_features.device):
            embedding = super().get_text_position_embeddings(widen(text_features), *args, **kwargs)  # type: ignore[misc]
        return embedding.to(text_features.dtype)


def is_free(*sides: Any) -> bool:
    """Tell whether an exporter keeps any of these sizes dynamic. Stock's `int` and `linspace` would silently fix it."""
    return any([isinstance(side, torch.SymInt) for side in sides])  # noqa: C419


class FreeReferencePoints(Override):
    """Deformable DETR's encoder, with reference points that keep the image size dynamic in an export or a trace."""

    def get_reference_points(self, shapes: Any, valid_ratios: Tensor, device: torch.device) -> Tensor:
        if not (is_free(*shapes[0]) or torch.jit.is_tracing()):  # a traced linspace of one step gives NaN
            return super().get_reference_points(shapes, valid_ratios, device)  # type: ignore[misc]
        levels = []
        for level, (height, width) in enumerate(shapes):
            ratio = valid_ratios[:, level, None, None]
            x = (torch.arange(width, device=device) + 0.5) / (ratio[..., 0] * width)
            y = (torch.arange(height, device=device)[:, None] + 0.5) / (ratio[..., 1] * height)
            levels.append(torch.stack(torch.broadcast_tensors(x, y), -1).flatten(1, 2))
        return torch.cat(levels, 1)[:, :, None] * valid_ratios[:, None]


class UncachedGridPositions(Override):
    """Builds the RT-DETR line's position embeddings without the process-wide cache of transformers 5.x.

    That cache makes the first step unlike the rest, and frees what graphs use.
    """

    embed_dim: int
    temperature: float

    def forward(self, *args: Any, **named: Any) -> Tensor:
        if not is_free(named.get("width"), named.get("height")):
            return super().forward(*args, **named)
        sines = grid_sines(named["height"], named["width"], self.embed_dim, self.temperature, named["device"])
        return sines.to(named["dtype"])

    def _cached_build_2d_sinusoidal_position_embedding(self, *args: Any, **kwargs: Any) -> Tensor:
        device = torch.device(kwargs.get("device") or "cpu")
        with without_autocast(device):
            if not gate.allows(FastPath.SHORTCUT, self):
                return self._build(*args, **kwargs)  # type: ignore[operator]
            return constant(self, ("grid", *args, *kwargs.items()), device, lambda: self._build(*args, **kwargs))  # type: ignore[operator]

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        build = getattr(sys.modules[stock.__module__], "build_2d_sinusoidal_position_embedding", None)
        return {"_build": staticmethod(build)}  # type: ignore[arg-type]
