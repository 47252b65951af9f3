"""The deformable attention layer of every family, on the backend's operator.

The whole layer is replaced, and not only its sampling core: several families check shapes on the host around the core,
and transformers 5 puts its hub kernel back on the core at every switch between train and eval.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import widen, without_autocast
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.engine.kernel_layers import is_plain_linear
from accel_detr.engine.layer_runner import LayerRunner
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
        return self._attend(queries, encoder_hidden_states, visible, reference_points, shapes, sizes, runner=None)

    def _attend(
        self,
        queries: Tensor,
        memory: Tensor,
        visible: Tensor | None,
        references: Tensor,
        shapes: Shapes,
        sizes: Any,
        runner: LayerRunner | None,
        keeps_weights: bool = True,
    ) -> tuple[Tensor, Any]:
        """Return the layer's output and weights. Its linear layers are called, unless there is a `runner` for them."""
        linears: Linears = _call if runner is None else runner.linears
        offsets, scores = linears(queries, self.sampling_offsets, self.attention_weights)
        offsets, scores = offsets.unflatten(-1, (self.n_heads, -1, 2)), scores.unflatten(-1, (self.n_heads, -1))
        scale, spread = self._steps_in_box()
        placement = Placement(references, offsets, scores, self._points(), self._is_discrete(), scale, spread, visible)
        result = None
        if runner is not None and not keeps_weights and self._should_sample_first(memory, placement):
            result = self._sample_then_project(runner, memory, shapes, placement)
        if result is None:
            result = self._sample(self._project(memory, "value_proj", linears), shapes, sizes, placement, keeps_weights)
        return self._project(result[0], "output_proj", linears), result[1]

    def _sample(
        self, value: Tensor, shapes: Shapes, sizes: Any, placement: Placement, keeps_weights: bool
    ) -> tuple[Tensor, Any]:
        """Place the samples and sum them: in one kernel where the backend has one, and else step by step."""
        backend = self._runtime.backend
        has_watched_core = hasattr(self, "attn") and gate.is_observed(self.attn)
        if not has_watched_core and gate.allows(FastPath.KERNEL):
            if backend.has_dense_kernels():  # here it may be done in place
                value, placement = self._without_padding(value, placement.visible), placement._replace(visible=None)
            heads = value.unflatten(-1, (self.n_heads, -1))
            result = backend.deformable_attention_around(heads, shapes, placement, keeps_weights)
            if result is not None:
                return result[0], None if result[1] is None else self._as_stock_returns(result[1])
        with without_autocast(value.device):
            # What is returned must lie on the path of the gradient, for those who retain it.
            returned = self._as_stock_returns(widen(placement.scores).softmax(-1))
            weights = returned.flatten(3)
            locations = self._locations(widen(placement.references), widen(placement.offsets), sizes)
            heads = self._without_padding(value, placement.visible).unflatten(-1, (self.n_heads, -1))
            if has_watched_core:
                return self._call_core(heads, shapes, locations, weights), returned
            points, is_discrete = placement.points, placement.discrete
            return backend.deformable_attention(heads, shapes, locations, weights, points, is_discrete), returned

    def _call_core(self, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
        """Call transformers' own sampling module, with the arguments that the stock layer gives it."""
        sizes, grid = level_sizes(shapes, value.device), (self.n_levels, self.n_points)
        starts = sizes.prod(1).cumsum(0) - sizes.prod(1)
        points = locations.unflatten(3, grid), weights.unflatten(3, grid)
        return self.attn(widen(value), sizes, shapes, starts, *points, self.im2col_step).to(value.dtype)

    def _project(self, x: Tensor, name: str, linears: Linears) -> Tensor:
        """Apply the named projection if the layer has it. D-FINE has no value and output projections."""
        return linears(x, getattr(self, name))[0] if hasattr(self, name) else x

    def _should_sample_first(self, memory: Tensor, placement: Placement) -> bool:
        """Tell whether so few points are read, as in a decoder, that projecting every pixel would be more work."""
        if placement.visible is not None or not is_plain_linear(getattr(self, "value_proj", None)):
            return False
        projected_samples = placement.scores.shape[:2].numel() * memory.shape[-1]
        return placement.scores.numel() * _SAMPLE_COST + projected_samples < memory.numel()

    def _sample_then_project(
        self, runner: LayerRunner, memory: Tensor, shapes: Shapes, placement: Placement
    ) -> tuple[Tensor, None] | None:
        """Sample `memory`, and then apply the value projection to the samples. Return None without a kernel for that.

        Sampling and projecting are both linear, so they commute. Each head samples all the channels.
        """
        backend, heads = runner.backend, self.n_heads
        batch, queries = placement.scores.shape[:2]
        references = placement.references[:, :, None].expand(batch, queries, heads, -1, -1).flatten(1, 2)
        offsets, scores = (t.reshape(batch, -1, 1, *t.shape[3:]) for t in (placement.offsets, placement.scores))
        as_queries = placement._replace(references=references, offsets=offsets, scores=scores)  # [B,Q*H,1,...]
        result = backend.deformable_attention_around(memory[:, :, None], shapes, as_queries, False)
        if result is None:
            return None
        sampled = result[0].view(batch, queries, heads, -1)
        products = runner.parts_of(self.value_proj, heads)
        output = torch.cat([product(sampled[:, :, head]) for head, product in enumerate(products)], -1)
        if self.value_proj.bias is not None:  # samples beyond the map's edge get none of it
            ones = memory.new_ones(*memory.shape[:2], 1, 1)
            inside: Any = backend.deformable_attention_around(ones, shapes, as_queries, False)
            bias = runner.derived(
                (self, "bias"), lambda: self.value_proj.bias.detach().to(output.dtype).view(heads, -1)
            )
            with without_autocast(memory.device):
                output.view(batch, queries, heads, -1).addcmul_(inside[0].view(batch, queries, heads, 1), bias)
        return output, None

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
