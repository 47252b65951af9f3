"""Deformable DETR, with or without box refinement and a first stage."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widen
from accel_detr.models.forwards.common import PaddedPyramidForward, select
from accel_detr.models.layers.geometry import level_sizes


class DeformableDetrForward(PaddedPyramidForward):
    def _run(self: Any, pixel_values: Tensor, pixel_mask: Tensor | None = None, **options: Any) -> Any:
        pyramid = self._pyramid(pixel_values, pixel_mask, self.input_proj)
        shared = {
            "spatial_shapes": level_sizes(pyramid.shapes, pixel_values.device),
            "spatial_shapes_list": pyramid.shapes,
            "valid_ratios": pyramid.valid_ratios,
            "return_dict": True,
            **options,
        }
        # By position, because the versions name these arguments differently.
        encoded = self.encoder(pyramid.features, pyramid.mask, pyramid.positions, **shared)
        memory = encoded.last_hidden_state

        scores = box_logits = None
        if self.config.two_stage:
            features, anchors = self._proposals(memory, ~pyramid.mask, pyramid.shapes)
            scores = self.decoder.class_embed[-1](features)
            box_logits = self.decoder.bbox_embed[-1](features) + anchors
            best = torch.topk(scores[..., 0], self.config.two_stage_num_proposals, dim=1)[1]
            chosen = select(box_logits, best).detach()
            references = chosen.sigmoid()
            embedded = self.pos_trans(self.get_proposal_pos_embed(chosen).to(memory.dtype))
            positions, queries = self.pos_trans_norm(embedded).chunk(2, -1)
        else:
            positions, queries = self.query_position_embeddings.weight.expand(memory.shape[0], -1, -1).chunk(2, -1)
            references = widen(self.reference_points(positions)).sigmoid()

        decoded = self.decoder(queries, memory, pyramid.mask, positions, references, **shared)
        return self._output_class(
            init_reference_points=references,
            last_hidden_state=decoded.last_hidden_state,
            intermediate_hidden_states=decoded.intermediate_hidden_states,
            intermediate_reference_points=decoded.intermediate_reference_points,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=memory,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            enc_outputs_class=scores,
            enc_outputs_coord_logits=box_logits,
        )
