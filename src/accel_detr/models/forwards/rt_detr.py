"""RT-DETR, RT-DETRv2, D-FINE and DEIMv2."""

import math
import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import widened
from accel_detr.engine import requested_outputs
from accel_detr.engine.layer_runner import LayerRunner
from accel_detr.engine.shape_cache import constant
from accel_detr.losses.denoising import make_denoising_group
from accel_detr.losses.matching import Targets
from accel_detr.models.forwards import rt_detr_decoder
from accel_detr.models.forwards.common import OwnForward, mask_or_ones, select, tokens
from accel_detr.models.layers.backbone import feature_maps
from accel_detr.models.layers.geometry import Float32Anchors, anchor_logits
from accel_detr.reference.deformable import Shapes


class RTDetrForward(OwnForward, Float32Anchors):
    backbone: nn.Module
    encoder: nn.Module
    enc_output: nn.Module
    enc_score_head: nn.Module
    enc_bbox_head: nn.Module
    decoder: Any
    encoder_input_proj: nn.ModuleList
    decoder_input_proj: nn.ModuleList
    weight_embedding: nn.Embedding
    denoising_class_embed: nn.Embedding

    def _run(self, pixel_values: Tensor, pixel_mask: Tensor | None = None, labels: Any = None, **options: Any) -> Any:
        encoded, encoded_maps = self._encode(pixel_values, pixel_mask, options)
        if torch.is_grad_enabled():  # before they are used, so that the returned ones can retain their gradients
            encoded_maps = [level.contiguous() for level in encoded_maps]
        # Levels beyond the encoder's are all made from its coarsest.
        coarsest = len(encoded_maps) - 1
        maps = [project(encoded_maps[min(level, coarsest)]) for level, project in enumerate(self.decoder_input_proj)]
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        memory = tokens(maps)

        anchors, inside = self._anchors(shapes, memory)
        features = self.enc_output(inside * memory)
        scores = self.enc_score_head(features)
        best = self._runtime.backend.top_indices(scores.amax(-1), self.config.num_queries)
        queries = select(features, best)
        if requested_outputs.includes("enc_outputs_coord_logits"):
            box_logits = self.enc_bbox_head(features) + anchors
            chosen = select(box_logits, best)
        else:
            box_logits, chosen = None, self.enc_bbox_head(queries) + select(anchors.expand(best.shape[0], -1, -1), best)
        references, boxes, queries = chosen, self._runtime.backend.function("sigmoid", chosen), queries.detach()
        if self.config.learn_initial_query:
            queries = self.weight_embedding.weight.expand(memory.shape[0], -1, -1)

        attention_mask = denoising = None
        if self.training and self.config.num_denoising > 0 and labels is not None:
            noisy_queries, noisy_boxes, attention_mask, denoising = self._denoising_group(labels, memory.device)
            if noisy_queries is not None:
                queries, references = torch.cat([noisy_queries, queries], 1), torch.cat([noisy_boxes, chosen], 1)

        references = references.detach()
        has_heads = self.decoder.bbox_embed is not None and self.decoder.class_embed is not None
        runner = self._runner_for(self.decoder, memory, options) if has_heads else None
        if runner:
            decoded = self._decode(runner, queries, runner.narrow(memory), shapes, boxes)
        else:
            decoded = self._call_decoder(queries, memory, attention_mask, references, shapes, options)
        return self._output_class(
            **decoded,
            encoder_last_hidden_state=encoded_maps,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            init_reference_points=references,
            enc_topk_logits=select(scores, best) if requested_outputs.includes("enc_topk_logits") else None,
            enc_topk_bboxes=boxes,
            enc_outputs_class=scores,
            enc_outputs_coord_logits=box_logits,
            denoising_meta_values=denoising,
        )

    def _encode(self, pixel_values: Tensor, pixel_mask: Tensor | None, options: Any) -> tuple[Any, list[Tensor]]:
        """Run the backbone and the encoder. Return the encoder's output and its feature maps."""
        stages = feature_maps(self.backbone, pixel_values)
        if stages is None:
            stages = [stage[0] for stage in self.backbone(pixel_values, mask_or_ones(pixel_values, pixel_mask))]
        projected = [self.encoder_input_proj[level](features) for level, features in enumerate(stages)]
        encoded = self.encoder(projected, return_dict=True, **options)
        return encoded, encoded.last_hidden_state

    def _anchors(self, shapes: Shapes, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the anchors' logits, and a mask that is 1 where they are clear of the image's edge."""

        def make() -> tuple[Tensor, Tensor]:
            logits, inside = anchor_logits(shapes, shapes, memory.device, widened(memory.dtype))
            return logits.masked_fill(~inside, torch.finfo(logits.dtype).max), inside.to(memory.dtype)

        return constant(self, ("anchors", *shapes, memory.dtype), memory.device, make)

    def _decode(self, runner: LayerRunner, x: Tensor, memory: Tensor, shapes: Shapes, boxes: Tensor) -> dict[str, Any]:
        """Run the decoder and its heads from their weights, and return its outputs by name."""
        return rt_detr_decoder.by_steps(runner, self.decoder, x, memory, shapes, boxes)

    def _call_decoder(
        self, queries: Tensor, memory: Tensor, mask: Any, references: Tensor, shapes: Shapes, options: Any
    ) -> dict[str, Any]:
        decoded = self.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=memory,
            encoder_attention_mask=mask,
            reference_points=references,
            spatial_shapes=None,  # only offsets around points are scaled by it, and these are within boxes
            spatial_shapes_list=shapes,
            return_dict=True,
            **options,
        )
        return {
            "last_hidden_state": decoded.last_hidden_state,
            "intermediate_hidden_states": decoded.intermediate_hidden_states,
            "intermediate_logits": decoded.intermediate_logits,
            "intermediate_reference_points": decoded.intermediate_reference_points,
            "intermediate_predicted_corners": decoded.intermediate_predicted_corners,
            "initial_reference_points": decoded.initial_reference_points,
            "decoder_hidden_states": decoded.hidden_states,
            "decoder_attentions": decoded.attentions,
            "cross_attentions": decoded.cross_attentions,
        }

    def _as_tuple(self, outputs: Any) -> tuple[Any, ...]:
        # 4.55 counts from the end, where it keeps a place for the denoising description.
        keeps_place = "return_dict" in self._argument_names and outputs.denoising_meta_values is None
        return (*outputs.to_tuple(), None) if keeps_place else outputs.to_tuple()

    def _denoising_group(self, labels: Any, device: torch.device) -> Any:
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


class DFineForward(RTDetrForward):
    #: What a decoder layer clamps its states to: the largest number of fp16.
    _state_limit: ClassVar[float] = 65504

    def _decode(self, runner: LayerRunner, x: Tensor, memory: Tensor, shapes: Shapes, boxes: Tensor) -> dict[str, Any]:
        return rt_detr_decoder.by_distributions(runner, self.decoder, x, memory, shapes, boxes, self._state_limit)


class Deimv2Forward(DFineForward):
    _state_limit = math.inf

    conv_encoder: Any

    def _encode(self, pixel_values: Tensor, pixel_mask: Tensor | None, options: Any) -> tuple[Any, list[Tensor]]:
        encoded = self.encoder(self.conv_encoder(pixel_values), return_dict=True, **options)
        return encoded, encoded.feature_maps
