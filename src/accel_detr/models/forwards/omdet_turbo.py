"""OmDet-Turbo's decoder."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.models.forwards.common import select
from accel_detr.models.layers.geometry import Float32Anchors
from accel_detr.models.layers.positions import is_free


class OmDetDecoder(Float32Anchors):
    num_queries: int
    learn_initial_query: bool
    class_distance_type: str
    encoder_vision_features: nn.Module
    encoder_class_head: nn.Module
    encoder_bbox_head: nn.Module
    tgt_embed: nn.Embedding

    def _get_decoder_input(self, memory: Tensor, shapes: Any, classes: Tensor, *denoising: Any) -> Any:
        """Select the decoder's queries and boxes, keeping the batch size dynamic for an exporter. Stock fixes it."""
        if self.training or not is_free(memory.shape[0]):
            return super()._get_decoder_input(memory, shapes, classes, *denoising)  # type: ignore[misc]
        anchors, inside = self.generate_anchors(shapes, device=memory.device, dtype=memory.dtype)
        features = self.encoder_vision_features(memory.masked_fill(~inside, 0))
        similarity = sys.modules[self.__module__].get_class_similarity
        scores = similarity(self.class_distance_type, features, self.encoder_class_head(classes).permute(1, 2, 0))
        best = torch.topk(scores.max(-1).values, self.num_queries, dim=1)[1]
        box_logits = select(self.encoder_bbox_head(features) + anchors, best)
        queries = (
            self.tgt_embed.weight.expand(best.shape[0], -1, -1) if self.learn_initial_query else select(features, best)
        )
        return queries, box_logits, box_logits.sigmoid(), select(scores, best), anchors
