"""Multi-scale deformable attention: each query sums a few weighted samples from each of several feature maps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.errors import InputError

#: (height, width) of each level.
Shapes = Sequence[tuple[int, int]]
#: [N,D,h*w], h, w, [N,Q,P,2] -> [N,D,Q,P]
Sampler = Callable[[Tensor, int, int, Tensor], Tensor]


def bilinear(level: Tensor, height: int, width: int, where: Tensor) -> Tensor:
    """Sample a level bilinearly. Pixel i covers [i, i + 1) / size, and the map is surrounded by zeros."""
    return F.grid_sample(level.unflatten(-1, (height, width)), 2 * where - 1, padding_mode="zeros", align_corners=False)


def deformable_attention(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool,
    sampler: Sampler = bilinear,
) -> Tensor:
    """Return multi-scale deformable attention.

    [B,S,H,D], [B,Q,H,P,2] as (x, y) in [0, 1], [B,Q,H,P] -> [B,Q,H*D]. `points` divides P among the levels.
    """
    batch, _, heads, channels = value.shape
    queries = locations.shape[1]
    exact = torch.promote_types(value.dtype, torch.float32)
    maps = value.to(exact).permute(0, 2, 3, 1).flatten(0, 1)  # [B*H,D,S]
    locations, weights = (t.to(exact).transpose(1, 2).flatten(0, 1) for t in (locations, weights))  # [B*H,Q,P,...]

    # Past [-1, 2] every map is left behind. A NaN location reads nothing, and makes its head's output NaN.
    locations = locations.detach() if discrete else locations
    weights = weights + torch.zeros_like(weights).masked_fill(locations.isnan().any(-1), torch.nan)
    locations = locations.nan_to_num(-1.0).clamp(-1, 2)  # in this order: Gaudi's clamp may drop a NaN

    total = maps.new_zeros(batch * heads, channels, queries) + 0 * weights.sum(-1)[:, None]
    for (height, width), level, where, weight in zip(
        shapes,
        maps.split([height * width for height, width in shapes], -1),
        locations.split(list(points), 2),
        weights.split(list(points), 2),
        strict=True,
    ):
        if height * width > 0:
            samples = (_nearest if discrete else sampler)(level, height, width, where)  # [B*H,D,Q,P]
            total = total + (samples * weight[:, None]).sum(-1)
    return total.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2).contiguous().to(value.dtype)


def _nearest(level: Tensor, height: int, width: int, where: Tensor) -> Tensor:
    """Sample one pixel for each point, by RT-DETRv2's rule: round location * size, and stay on the map."""
    column = (where[..., 0] * width + 0.5).long().clamp(0, width - 1)
    row = (where[..., 1] * height + 0.5).long().clamp(0, height - 1)
    pixel = (row * width + column).flatten(1)[:, None].expand(-1, level.shape[1], -1)
    return level.gather(2, pixel).view(*level.shape[:2], *where.shape[1:3])


def check_arguments(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points: Sequence[int]) -> None:
    if value.ndim != 4 or locations.ndim != 5 or locations.shape[-1] != 2:
        problem = "value must be [B,S,H,D], and locations [B,Q,H,L,P,2] or, with points_per_level, [B,Q,H,P,2]"
    elif weights.shape != locations.shape[:-1]:
        problem = "weights must have the shape of locations without its last dimension"
    elif (value.shape[0], value.shape[2]) != (locations.shape[0], locations.shape[2]):
        problem = "value and locations must agree on the batch size and the number of heads"
    elif len(points) != len(shapes) or sum(points) != locations.shape[3] or any(count < 0 for count in points):
        problem = f"points per level {list(points)} must divide the locations' points among the {len(shapes)} levels"
    elif any(height < 0 or width < 0 for height, width in shapes):
        problem = "level sizes cannot be negative"
    elif sum([height * width for height, width in shapes]) != value.shape[1]:
        problem = "the levels' pixels must add up to value's second dimension"
    elif not all(tensor.is_floating_point() for tensor in (value, locations, weights)):
        problem = f"tensors must be floating-point, not {value.dtype}, {locations.dtype} and {weights.dtype}"
    elif not value.device == locations.device == weights.device:
        problem = f"tensors must share a device, not {value.device}, {locations.device} and {weights.device}"
    else:
        return
    raise mismatch(problem, value, shapes, locations, weights)


def mismatch(problem: str, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> InputError:
    return InputError(
        f"deformable_attention: {problem}. Got value {list(value.shape)}, shapes {list(shapes)}, "
        f"locations {list(locations.shape)} and weights {list(weights.shape)}."
    )
