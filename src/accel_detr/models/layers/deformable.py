"""The deformable attention layer of every family, on the backend's operator.

The whole layer is replaced, and not only its sampling core: several families check shapes on the host around the core,
and transformers 5 puts its hub kernel back on the core at every switch between train and eval.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import compute_dtype, widen, without_autocast
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.engine.kernel_layers import is_plain_linear
from accel_detr.engine.overrides import Override
from accel_detr.models.layers.geometry import level_sizes
from accel_detr.reference.deformable import Shapes
from accel_detr.reference.placement import Placement

#: Sampling one channel at one point takes about as long as this many of a projection's multiply-adds.
_SAMPLE_COST = 32
#: (input, *layers) -> each layer's result.
Linears = Callable[..., Sequence[Tensor]]


def _call(x: Tensor, *layers: Any) -> list[Tensor]:
    return [layer(x) for layer in layers]


class DeformableAttention(Override):
    """Deformable attention with the same number of points on each level, placed around a point or within a box."""

    summary = "deformable attention layers"

    n_heads: int
    n_levels: int
    n_points: int
    im2col_step: int
    sampling_offsets: nn.Linear
    attention_weights: nn.Linear
    value_proj: nn.Linear
    attn: nn.Module

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        reference_points: Any = None,
        spatial_shapes: Any = None,
        spatial_shapes_list: Any = None,
        *unused: Any,
        **also_unused: Any,
    ) -> tuple[Tensor, Tensor]:
        queries = hidden_states if position_embeddings is None else hidden_states + position_embeddings
        shapes = [(height, width) for height, width in spatial_shapes_list]
        sizes = spatial_shapes if isinstance(spatial_shapes, Tensor) else shapes
        visible = None if attention_mask is None else self._visible(attention_mask)
        return self._attend(queries, encoder_hidden_states, visible, reference_points, shapes, sizes, _call)

    def _attend(
        self,
        queries: Tensor,
        memory: Tensor,
        visible: Tensor | None,
        references: Tensor,
        shapes: Shapes,
        sizes: Any,
        linears: Linears,
        keeps_weights: bool = True,
    ) -> tuple[Tensor, Any]:
        offsets, scores = linears(queries, self.sampling_offsets, self.attention_weights)
        offsets, scores = offsets.unflatten(-1, (self.n_heads, -1, 2)), scores.unflatten(-1, (self.n_heads, -1))
        has_watched_core = hasattr(self, "attn") and gate.is_observed(self.attn)
        samples_first = not has_watched_core and visible is None and self._should_sample_first(memory, scores)
        value = memory if samples_first else self._project(memory, "value_proj", linears)
        result = None
        if not (samples_first or has_watched_core) and gate.allows(FastPath.KERNEL):
            scale, spread = self._steps_in_box()
            placement = Placement(
                references, offsets, scores, self._points(), self._is_discrete(), scale, spread, visible
            )
            heads = value.unflatten(-1, (self.n_heads, -1))
            result = self._runtime.backend.deformable_attention_around(heads, shapes, placement, keeps_weights)
            if result is not None:
                result = result[0], None if result[1] is None else self._as_stock_returns(result[1])
        if result is None:
            with without_autocast(value.device):
                # What is returned must lie on the path of the gradient, for those who retain it.
                returned = self._as_stock_returns(widen(scores).softmax(-1))
                weights, locations = returned.flatten(3), self._locations(widen(references), widen(offsets), sizes)
                if samples_first:
                    result = self._sample_then_project(memory, shapes, locations, weights), returned
                else:
                    heads = self._without_padding(value, visible).unflatten(-1, (self.n_heads, -1))
                    sample = self._call_core if has_watched_core else self._sample
                    result = sample(heads, shapes, locations, weights), returned
        return self._project(result[0], "output_proj", linears), result[1]

    def _call_core(self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        """Call transformers' own sampling module, with the arguments that the stock layer gives it."""
        sizes, grid = level_sizes(shapes, value.device), (self.n_levels, self.n_points)
        starts = sizes.prod(1).cumsum(0) - sizes.prod(1)
        points = locations.unflatten(3, grid), weights.unflatten(3, grid)
        return self.attn(widen(value), sizes, shapes, starts, *points, self.im2col_step).to(value.dtype)

    def _project(self, x: Tensor, name: str, linears: Linears) -> Tensor:
        """Apply the named projection if the layer has it. D-FINE has no value and output projections."""
        return linears(x, getattr(self, name))[0] if hasattr(self, name) else x

    def _sample(self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        backend = self._runtime.backend
        return backend.deformable_attention(value, shapes, locations, weights, self._points(), self._is_discrete())

    def _should_sample_first(self, memory: Tensor, scores: Tensor) -> bool:
        """Tell whether so few points are read, as in a decoder, that projecting every pixel would be more work."""
        if not is_plain_linear(getattr(self, "value_proj", None)) or self._runtime.kernel_problem:
            return False
        in_float32 = compute_dtype(memory.device, memory.dtype) == torch.float32
        return in_float32 and scores.numel() * _SAMPLE_COST < memory.numel()

    def _sample_then_project(self, memory: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        """Sample `memory`, and then apply the value projection to the samples.

        Sampling and projecting are both linear, so they commute. Each head samples all the channels.
        """
        weight, bias, heads = self.value_proj.weight, self.value_proj.bias, self.n_heads
        points = (shapes, locations.flatten(1, 2)[:, :, None], weights.flatten(1, 2)[:, :, None])  # [B,Q*H,1,...]
        sampled = self._sample(memory[:, :, None], *points).view(-1, heads, memory.shape[-1])
        output = sampled.transpose(0, 1) @ weight.unflatten(0, (heads, -1)).mT  # [H,B*Q,D]
        if bias is not None:  # samples beyond the map's edge get none of it
            inside = self._sample(memory.new_ones(*memory.shape[:2], 1, 1), *points)
            output.addcmul_(inside.view(-1, heads).T[..., None], bias.view(heads, 1, -1))
        return output.transpose(0, 1).reshape(*weights.shape[:2], -1)

    def _without_padding(self, value: Tensor, visible: Tensor | None) -> Tensor:
        if visible is None:
            return value
        is_private = is_plain_linear(getattr(self, "value_proj", None))
        return (value.masked_fill_ if is_private else value.masked_fill)(~visible[..., None], 0)

    def _visible(self, mask: Tensor) -> Tensor:
        return mask

    def _steps_in_box(self) -> tuple[float, Tensor | None]:
        """Return the factors that scale offsets within a box: `Placement.scale` and `Placement.spread`."""
        return 0.5 / self.n_points, None

    def _points(self) -> list[int]:
        return [self.n_points] * self.n_levels

    def _is_discrete(self) -> bool:
        return False

    def _locations(self, references: Tensor, offsets: Tensor, sizes: Any) -> Tensor:
        references = references[:, :, None, :, None]  # [B,Q,1,L,1,2 or 4]
        if references.shape[-1] == 4:
            step = references[..., 2:] * (0.5 / self.n_points)
        else:  # offsets are in pixels of their level
            sizes = sizes if isinstance(sizes, Tensor) else level_sizes(sizes, offsets.device)
            step = sizes.flip(-1).to(offsets.dtype).reciprocal()[:, None]
        # Spread over the points first: torch vectorises a broadcast over 32 numbers, but not one over 2.
        grid = (self.n_levels, self.n_points, 2)
        centre, step = (t.expand(*t.shape[:-3], *grid).flatten(-3) for t in (references[..., :2], step))
        offsets = offsets.flatten(-2)
        if is_plain_linear(self.sampling_offsets) and offsets.dtype == centre.dtype:  # nobody else has seen them
            return offsets.mul_(step).add_(centre).unflatten(-1, (-1, 2))
        return torch.addcmul(centre, offsets, step).unflatten(-1, (-1, 2))

    def _as_stock_returns(self, weights: Tensor) -> Tensor:
        return weights.unflatten(-1, (self.n_levels, self.n_points))


class Mask2FormerAttention(DeformableAttention):
    def _visible(self, mask: Tensor) -> Tensor:
        return ~mask


class RTDetrV2Attention(DeformableAttention):
    """Deformable attention with any number of points on each level, within a box, optionally without interpolation."""

    n_points_list: list[int]
    n_points_scale: Tensor
    offset_scale: float
    method: str

    def _points(self) -> list[int]:
        return self.n_points_list

    def _point_scale(self) -> Tensor:
        return self.n_points_scale

    def _is_discrete(self) -> bool:
        return self.method == "discrete"

    def _locations(self, references: Tensor, offsets: Tensor, sizes: Any) -> Tensor:
        boxes = references[:, :, None]  # [B,Q,1,1,4]
        return boxes[..., :2] + offsets * widen(self._point_scale())[:, None] * boxes[..., 2:] * self.offset_scale

    def _steps_in_box(self) -> tuple[float, Tensor | None]:
        return self.offset_scale, self._point_scale()

    def _as_stock_returns(self, weights: Tensor) -> Tensor:
        return weights


class DFineAttention(RTDetrV2Attention):
    """RT-DETRv2's deformable attention, without the value and output projections."""

    num_points_list: list[int]
    num_points_scale: Tensor
    decoder_method: str

    def _points(self) -> list[int]:
        return self.num_points_list

    def _point_scale(self) -> Tensor:
        return self.num_points_scale

    def _is_discrete(self) -> bool:
        return self.decoder_method == "discrete"
