"""The deformable attention layer of every family, on the backend's operator.

The whole layer is replaced, and not only its sampling core: several families check shapes on the host around the core,
and transformers 5 puts its hub kernel back on the core at every switch between train and eval.
"""

from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import compute_dtype, widen, without_autocast
from accel_detr.engine import gate
from accel_detr.engine.dense import is_plain_linear
from accel_detr.engine.gate import FastPath
from accel_detr.engine.override import Override
from accel_detr.models.layers.geometry import level_sizes
from accel_detr.reference.deformable import Shapes

#: Sampling one channel at one point takes about as long as this many of a projection's multiply-adds.
_SAMPLE_COST = 32


class DeformableAttention(Override):
    """The same number of points on each level, placed around a point or within a box."""

    summary = "deformable attention layers"

    def forward(
        self: Any,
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
        offsets = widen(self.sampling_offsets(queries)).unflatten(-1, (self.n_heads, -1, 2))  # [B,Q,H,P,2]
        scores = widen(self.attention_weights(queries)).unflatten(-1, (self.n_heads, -1))
        shapes = [(height, width) for height, width in spatial_shapes_list]
        memory = encoder_hidden_states
        samples_first = attention_mask is None and self._should_sample_first(memory, scores)
        value = memory if samples_first else self._values(memory, attention_mask).unflatten(-1, (self.n_heads, -1))
        with without_autocast(value.device):
            weights = scores.softmax(-1)
            sizes = spatial_shapes if isinstance(spatial_shapes, Tensor) else shapes
            locations = self._locations(widen(reference_points), offsets, sizes)
            output = (self._sample_then_project if samples_first else self._sample)(value, shapes, locations, weights)
        return self._outputs(output, weights)

    def _sample(self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        backend = self._runtime.backend
        return backend.deformable_attention(value, shapes, locations, weights, self._points(), self._is_discrete())

    def _should_sample_first(self, memory: Tensor, scores: Tensor) -> bool:
        """Whether so few points are read, as in a decoder, that projecting every pixel would be the larger work."""
        if not is_plain_linear(getattr(self, "value_proj", None)) or self._runtime.kernel_problem:
            return False
        in_float32 = compute_dtype(memory.device, memory.dtype) == torch.float32
        return in_float32 and scores.numel() * _SAMPLE_COST < memory.numel()

    def _sample_then_project(self: Any, memory: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        """Sampling and projecting are both linear, so they commute. Each head samples all the channels."""
        weight, bias, heads = self.value_proj.weight, self.value_proj.bias, self.n_heads
        points = (shapes, locations.flatten(1, 2)[:, :, None], weights.flatten(1, 2)[:, :, None])  # [B,Q*H,1,...]
        sampled = self._sample(memory[:, :, None], *points).view(-1, heads, memory.shape[-1])
        output = sampled.transpose(0, 1) @ weight.unflatten(0, (heads, -1)).mT  # [H,B*Q,D]
        if bias is not None:  # samples beyond the map's edge get none of it
            inside = self._sample(memory.new_ones(*memory.shape[:2], 1, 1), *points)
            output.addcmul_(inside.view(-1, heads).T[..., None], bias.view(heads, 1, -1))
        return output.transpose(0, 1).reshape(*weights.shape[:2], -1)

    def _values(self: Any, memory: Tensor, mask: Tensor | None) -> Tensor:
        value = self.value_proj(memory)
        if mask is None:
            return value
        is_private = gate.allows(FastPath.SHORTCUT, self.value_proj)
        return (value.masked_fill_ if is_private else value.masked_fill)(self._padding(mask)[..., None], 0)

    def _padding(self, mask: Tensor) -> Tensor:
        return ~mask

    def _points(self: Any) -> list[int]:
        return [self.n_points] * self.n_levels

    def _is_discrete(self) -> bool:
        return False

    def _locations(self: Any, references: Tensor, offsets: Tensor, sizes: Any) -> Tensor:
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

    def _outputs(self: Any, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self.output_proj(output), weights.unflatten(-1, (self.n_levels, self.n_points))


class Mask2FormerAttention(DeformableAttention):
    def _padding(self, mask: Tensor) -> Tensor:
        return mask


class RTDetrV2Attention(DeformableAttention):
    """Any number of points on each level, within a box, and optionally without interpolation."""

    def _points(self: Any) -> list[int]:
        return self.n_points_list

    def _point_scale(self: Any) -> Tensor:
        return self.n_points_scale

    def _is_discrete(self: Any) -> bool:
        return self.method == "discrete"

    def _locations(self: Any, references: Tensor, offsets: Tensor, sizes: Any) -> Tensor:
        boxes = references[:, :, None]  # [B,Q,1,1,4]
        return boxes[..., :2] + offsets * widen(self._point_scale())[:, None] * boxes[..., 2:] * self.offset_scale

    def _outputs(self: Any, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self.output_proj(output), weights


class DFineAttention(RTDetrV2Attention):
    """As RT-DETRv2, without the value and output projections."""

    def _values(self, memory: Tensor, mask: Tensor | None) -> Tensor:
        return memory if mask is None else memory.masked_fill(~mask[..., None], 0)

    def _points(self: Any) -> list[int]:
        return self.num_points_list

    def _point_scale(self: Any) -> Tensor:
        return self.num_points_scale

    def _is_discrete(self: Any) -> bool:
        return self.decoder_method == "discrete"

    def _outputs(self, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return output, weights
