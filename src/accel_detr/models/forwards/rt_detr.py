"""RT-DETR, RT-DETRv2 and D-FINE."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widened
from accel_detr.losses.denoising import make_denoising_group
from accel_detr.losses.matching import Targets
from accel_detr.models.forwards.common import OwnForward, mask_or_ones, select, tokens
from accel_detr.models.layers.geometry import Float32Anchors, anchor_logits


class RTDetrForward(OwnForward, Float32Anchors):
    def _run(
        self: Any, pixel_values: Tensor, pixel_mask: Tensor | None = None, labels: Any = None, **options: Any
    ) -> Any:
        stages = self.backbone(pixel_values, mask_or_ones(pixel_values, pixel_mask))
        projected = [self.encoder_input_proj[level](features) for level, (features, _) in enumerate(stages)]
        encoded = self.encoder(projected, return_dict=True, **options)
        maps = encoded.last_hidden_state
        # Levels beyond the encoder's are all made from its coarsest.
        maps = [project(maps[min(level, len(maps) - 1)]) for level, project in enumerate(self.decoder_input_proj)]
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        memory = tokens(maps)

        anchors, inside = anchor_logits(shapes, shapes, memory.device, widened(memory.dtype))
        features = self.enc_output(inside.to(memory.dtype) * memory)
        scores = self.enc_score_head(features)
        box_logits = self.enc_bbox_head(features) + anchors.masked_fill(~inside, torch.finfo(anchors.dtype).max)
        best = torch.topk(scores.max(-1).values, self.config.num_queries, dim=1)[1]
        references = chosen = select(box_logits, best)
        if self.config.learn_initial_query:
            queries = self.weight_embedding.weight.expand(memory.shape[0], -1, -1)
        else:
            queries = select(features, best).detach()

        attention_mask = denoising = None
        if self.training and self.config.num_denoising > 0 and labels is not None:
            noisy_queries, noisy_boxes, attention_mask, denoising = self._denoising_group(labels, memory.device)
            if noisy_queries is not None:
                queries, references = torch.cat([noisy_queries, queries], 1), torch.cat([noisy_boxes, chosen], 1)

        references = references.detach()
        decoded = self.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=memory,
            encoder_attention_mask=attention_mask,
            reference_points=references,
            spatial_shapes=None,  # only offsets around points are scaled by it, and these are within boxes
            spatial_shapes_list=shapes,
            return_dict=True,
            **options,
        )
        return self._output_class(
            last_hidden_state=decoded.last_hidden_state,
            intermediate_hidden_states=decoded.intermediate_hidden_states,
            intermediate_logits=decoded.intermediate_logits,
            intermediate_reference_points=decoded.intermediate_reference_points,
            intermediate_predicted_corners=decoded.intermediate_predicted_corners,
            initial_reference_points=decoded.initial_reference_points,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoded.last_hidden_state,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            init_reference_points=references,
            enc_topk_logits=select(scores, best),
            enc_topk_bboxes=chosen.sigmoid(),
            enc_outputs_class=scores,
            enc_outputs_coord_logits=box_logits,
            denoising_meta_values=denoising,
        )

    def _as_tuple(self, outputs: Any) -> tuple[Any, ...]:
        # 4.55 counts from the end, where it keeps a place for the denoising description.
        keeps_place = "return_dict" in self._argument_names and outputs.denoising_meta_values is None
        return (*outputs.to_tuple(), None) if keeps_place else outputs.to_tuple()

    def _denoising_group(self: Any, labels: Any, device: torch.device) -> Any:
        config = self.config
        if isinstance(labels, Mapping):
            targets = Targets.of(labels, config.num_labels, device, torch.float32)  # type: ignore[arg-type]
            return make_denoising_group(targets, config, self.denoising_class_embed)
        # A list gets here only on its way to code of the user's, which may need stock's description of the queries.
        return sys.modules[self.__module__].get_contrastive_denoising_training_group(
            labels,
            config.num_labels,
            config.num_queries,
            self.denoising_class_embed,
            config.num_denoising,
            config.label_noise_ratio,
            config.box_noise_scale,
        )
