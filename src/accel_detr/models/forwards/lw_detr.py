"""LW-DETR and RF-DETR. Training has several groups of queries, each with proposals of its own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import widened, without_autocast
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.layer_runner import LayerRunner
from accel_detr.engine.shape_cache import constant
from accel_detr.models.forwards.common import OwnForward, mask_or_ones, select, tokens
from accel_detr.models.layers import blocks
from accel_detr.models.layers.geometry import Float32Proposals, anchor_boxes, unpadded_extents, widths_and_heights
from accel_detr.models.layers.sines import sines
from accel_detr.reference.deformable import Shapes

_TEMPERATURE = 10000  # fixed in transformers' decoder


class LwDetrForward(OwnForward, Float32Proposals):
    group_detr: int
    num_queries: int
    backbone: nn.Module
    decoder: Any
    enc_output: nn.ModuleList
    enc_output_norm: nn.ModuleList
    enc_out_class_embed: nn.ModuleList
    enc_out_bbox_embed: nn.ModuleList
    reference_point_embed: nn.Embedding
    query_feat: nn.Embedding

    def _run(self, pixel_values: Tensor, pixel_mask: Tensor | None = None, **options: Any) -> Any:
        stages = self.backbone(pixel_values, mask_or_ones(pixel_values, pixel_mask))
        extras = {}
        if isinstance(stages[0], Tensor):  # RF-DETR has one level, and returns it
            stages, extras = [stages], {"backbone_features": stages[0]}
        shapes = [(level.shape[2], level.shape[3]) for level, _ in stages]
        memory = tokens([level for level, _ in stages])
        visible = None if pixel_mask is None else torch.cat([mask.flatten(1) for _, mask in stages], 1)
        anchors, unusable, ratios = self._anchors(shapes, visible, memory)

        usable, groups = memory.masked_fill(unusable, 0), range(self.group_detr if self.training else 1)
        selected = [self._propose(group, usable, anchors, unusable) for group in groups]
        chosen, proposals = (
            torch.cat(parts, 1) if self.training else parts[0] for parts in zip(*selected, strict=True)
        )
        references = _moved(proposals.detach(), self.reference_point_embed.weight[: chosen.shape[1]])
        queries = self.query_feat.weight[: chosen.shape[1]].expand(memory.shape[0], -1, -1)

        runner = self._runner_for(self.decoder, memory, options)
        if runner:
            decoded = self._decode(runner, queries, runner.narrow(memory), visible, references, shapes, ratios)
        else:
            decoded = self.decoder(
                inputs_embeds=queries,
                reference_points=references,
                spatial_shapes_list=shapes,
                valid_ratios=ratios.expand(memory.shape[0], -1, -1).clone(),
                encoder_hidden_states=memory,
                encoder_attention_mask=visible,
                return_dict=True,
                **options,
            )
        return self._output_class(
            init_reference_points=references,
            enc_outputs_class=chosen,
            enc_outputs_coord_logits=proposals,
            **decoded,
            **extras,
        )

    def _propose(self, group: int, memory: Tensor, anchors: Tensor, unusable: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and boxes of the positions that score best for this group."""
        features = self.enc_output_norm[group](self.enc_output[group](memory))
        scores = self.enc_out_class_embed[group](features).masked_fill(unusable, -math.inf)
        best = self._runtime.backend.top_indices(scores.amax(-1), self.num_queries)
        box_head, chosen = self.enc_out_bbox_embed[group], select(features, best)
        is_observed = any([gate.is_observed(part) for part in box_head.modules()])  # noqa: C419
        steps = select(box_head(features), best) if is_observed else box_head(chosen)  # nobody would see the others
        return chosen, _moved(select(anchors.expand(best.shape[0], -1, -1), best), steps)

    def _anchors(self, shapes: Shapes, visible: Tensor | None, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the anchor boxes [B,S,4], which are unusable [B,S,1], and each level's unpadded share [B,L,2]."""
        device, dtype = memory.device, widened(memory.dtype)

        def make(visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            extents = unpadded_extents(visible, shapes)
            boxes, inside = anchor_boxes(shapes, extents, device, dtype)
            unusable = ~(inside & visible[..., None])
            sides = torch.cat([side for extent in extents for side in extent[::-1]], 1).view(visible.shape[0], -1, 2)
            return boxes.masked_fill(unusable, 0), unusable, sides / widths_and_heights(self, shapes, boxes)

        if visible is not None:
            return make(visible)
        return constant(
            self, ("boxes", *shapes, dtype), device, lambda: make(memory.new_ones(1, memory.shape[1], dtype=torch.bool))
        )

    def _decode(
        self,
        runner: LayerRunner,
        x: Tensor,
        memory: Tensor,
        visible: Any,
        boxes: Tensor,
        shapes: Shapes,
        ratios: Tensor,
    ) -> dict[str, Tensor]:
        decoder, around = self.decoder, boxes[:, :, None] * ratios.repeat(1, 1, 2)[:, None]
        left, top, *size = around[:, :, 0].unbind(-1)
        angles = torch.stack([top, left, *size], -1) * (2 * math.pi)
        positions = blocks.head(runner, decoder.ref_point_head, sines(self, angles, x.shape[-1] // 2, _TEMPERATURE))
        positions, sample = runner.narrow(positions), blocks.sampling(runner, memory, visible, around, shapes)
        returned, states = runner.normed_type(x), []
        for layer in decoder.layers:
            x = blocks.decoder_layer(runner, layer, x, positions, sample)
            if layer is decoder.layers[-1] or requested_outputs.includes("intermediate_hidden_states"):
                states.append(runner.norm(decoder.layernorm, x, dtype=returned))
        return {
            "last_hidden_state": states[-1],
            "intermediate_hidden_states": torch.stack(states),
            "intermediate_reference_points": boxes[None].clone(),
        }


def _moved(boxes: Tensor, steps: Tensor) -> Tensor:
    """Return the boxes moved by `steps`: centres in units of a box's size, and sizes by a factor."""
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    with without_autocast(boxes.device):
        return torch.cat([torch.addcmul(centres, steps[..., :2], sizes), steps[..., 2:].exp() * sizes], -1)
