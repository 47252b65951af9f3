"""Deformable DETR, with or without box refinement and a first stage."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from accel_detr.backend import Backend
from accel_detr.common.autocast import widen, widened
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.gate import FastPath
from accel_detr.engine.layer_runner import LayerRunner
from accel_detr.engine.overrides import Override, by_name
from accel_detr.models.forwards.common import PaddedPyramidForward, Pyramid, moved_in_logits, select, tokens
from accel_detr.models.layers import blocks
from accel_detr.models.layers.backbone import feature_maps
from accel_detr.models.layers.geometry import level_sizes, pixel_centres, widths_and_heights
from accel_detr.models.layers.positions import is_plain_sine
from accel_detr.models.layers.sines import grid_of


class DeformableDetrForward(PaddedPyramidForward):
    encoder: Any
    decoder: Any
    input_proj: nn.ModuleList
    query_position_embeddings: nn.Embedding
    reference_points: nn.Module
    pos_trans: nn.Module
    pos_trans_norm: nn.Module
    get_proposal_pos_embed: Callable[[Tensor], Tensor]

    def _run(self, pixel_values: Tensor, pixel_mask: Tensor | None = None, **options: Any) -> Any:
        encoder = self._runner_for(self.encoder, pixel_values, options)
        decoder = self._runner_for(self.decoder, pixel_values, options)
        if encoder and decoder:
            return self._infer(encoder, decoder, pixel_values, pixel_mask)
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
        queries, positions, references, proposals = self._queries(memory, pyramid)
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
            **proposals,
        )

    def _queries(self, memory: Tensor, pyramid: Pyramid) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """Return the decoder's queries, their positions and reference points, and the first stage's outputs."""
        if not self.config.two_stage:
            positions, queries = self.query_position_embeddings.weight.expand(memory.shape[0], -1, -1).chunk(2, -1)
            return queries, positions, widen(self.reference_points(positions)).sigmoid(), {}
        features, anchors = self._proposals(memory, ~pyramid.mask, pyramid.shapes)
        scores = self.decoder.class_embed[-1](features)
        best = self._runtime.backend.top_indices(scores[..., 0], self.config.two_stage_num_proposals)
        box_head = self.decoder.bbox_embed[-1]
        if requested_outputs.includes("enc_outputs_coord_logits"):
            box_logits = box_head(features) + anchors
            chosen = select(box_logits, best).detach()
        else:
            box_logits, chosen = None, box_head(select(features, best)) + select(anchors, best)
        embedded = self.pos_trans(self.get_proposal_pos_embed(chosen).to(memory.dtype))
        positions, queries = self.pos_trans_norm(embedded).chunk(2, -1)
        return (
            queries,
            positions,
            chosen.sigmoid(),
            {"enc_outputs_class": scores, "enc_outputs_coord_logits": box_logits},
        )

    def _infer(
        self, encoder: LayerRunner, decoder: LayerRunner, pixel_values: Tensor, pixel_mask: Tensor | None
    ) -> Any:
        pyramid = self._quick_pyramid(pixel_values, pixel_mask) or self._pyramid(
            pixel_values, pixel_mask, self.input_proj
        )
        shapes, ratios, visible = pyramid.shapes, pyramid.valid_ratios, None if pixel_mask is None else pyramid.mask
        extents = ratios * widths_and_heights(self, shapes, ratios)
        centres = [level / extents[:, None, i] for i, level in enumerate(pixel_centres(self, shapes, ratios))]
        around = torch.cat(centres, 1)[:, :, None] * ratios[:, None]
        memory, positions = encoder.narrow(pyramid.features), encoder.narrow(pyramid.positions)
        for layer in self.encoder.layers:
            attended = blocks.sampling(encoder, memory, visible, around, shapes)(layer.self_attn, memory + positions)
            memory = blocks.encoder_layer(encoder, layer, memory, attended)

        is_read = self.config.two_stage or requested_outputs.includes("encoder_last_hidden_state")
        encoded = memory.to(encoder.normed_type(pyramid.features)) if is_read else memory
        x, positions, first_references, proposals = self._queries(encoded, pyramid)
        positions, returned, references = decoder.narrow(positions), decoder.normed_type(x), first_references
        states, boxes, box_heads = [], [], self.decoder.bbox_embed
        for index, layer in enumerate(self.decoder.layers):
            if index == 0 or box_heads is not None:
                around = references[:, :, None] * ratios.repeat(1, 1, references.shape[-1] // 2)[:, None]
            sample = blocks.sampling(decoder, memory, visible, around, shapes)
            x = blocks.decoder_layer(decoder, layer, x, positions, sample, returned)
            if box_heads is not None:
                references = _moved(decoder.backend, references, blocks.head(decoder, box_heads[index], x))
            states.append(x)
            boxes.append(references)
        return self._output_class(
            init_reference_points=first_references,
            last_hidden_state=x,
            intermediate_hidden_states=torch.stack(states, 1),
            intermediate_reference_points=torch.stack(boxes, 1),
            encoder_last_hidden_state=encoded,
            **proposals,
        )

    def _quick_pyramid(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> Pyramid | None:
        embedding = getattr(self.backbone, "position_embedding", None) or self.position_embedding
        stages = feature_maps(self.backbone, pixel_values) if is_plain_sine(embedding) else None
        if stages is None:
            return None
        maps = self._levels(stages, self.input_proj)
        shapes, features = [(level.shape[2], level.shape[3]) for level in maps], tokens(maps)
        grid = grid_of(embedding, pixel_mask, shapes, 0.5, features.device, widened(features.dtype))
        levels = grid.positions.split([height * width for height, width in shapes], 1)
        positions = torch.cat([level + self.level_embed[i] for i, level in enumerate(levels)], 1)
        ratios, batch = grid.extents / widths_and_heights(self, shapes, grid.extents), features.shape[0]
        return Pyramid(features, positions, grid.visible.expand(batch, -1), shapes, ratios.expand(batch, -1, -1))


def _moved(backend: Backend, references: Tensor, steps: Tensor) -> Tensor:
    """Return the boxes that result from adding a head's steps, in logits, to reference points or boxes."""
    if references.shape[-1] == 4:
        return moved_in_logits(backend, references, steps)
    centres = steps[..., :2] + backend.function("logit", references)
    return backend.function("sigmoid", torch.cat([centres, steps[..., 2:]], -1))


class LastLayerHeads(Override):
    """Runs only the last decoder layer's heads, in inference without labels.

    Stock runs the heads of every decoder layer, and returns only the last.
    """

    _output_class: ClassVar[Any]

    config: Any
    model: nn.Module
    class_embed: nn.ModuleList
    bbox_embed: nn.ModuleList

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        return {"_output_class": sys.modules[stock.__module__].DeformableDetrObjectDetectionOutput}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not gate.allows(FastPath.PREPARED, self):
            return super().forward(*args, **kwargs)
        named = by_name(self, args, kwargs)
        labels, as_dict = named.pop("labels", None), named.pop("return_dict", None)
        is_watched = any(map(gate.is_intercepted, [*self.class_embed.modules(), *self.bbox_embed.modules()]))
        if labels is not None or is_watched or not (self.config.return_dict and as_dict in (None, True)):
            return super().forward(*args, **kwargs)
        outputs = self.model(**named)
        last = outputs.intermediate_hidden_states.shape[1] - 1
        references = outputs.intermediate_reference_points[:, last - 1] if last else outputs.init_reference_points
        x, passed_on = outputs.last_hidden_state, {field.name for field in dataclasses.fields(self._output_class)}
        return self._output_class(
            logits=self.class_embed[last](x),
            pred_boxes=_moved(self._runtime.backend, references, self.bbox_embed[last](x)),
            **{name: value for name, value in outputs.items() if name in passed_on},
        )
