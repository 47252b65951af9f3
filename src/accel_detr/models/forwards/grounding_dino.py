"""Grounding DINO and MM Grounding DINO."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from accel_detr.common.autocast import widen
from accel_detr.engine.overrides import Override, by_name
from accel_detr.models.forwards.common import PaddedPyramidForward, moved_in_logits, select
from accel_detr.models.layers.attention import additive_mask


def phrase_structure(separators: Tensor) -> tuple[Tensor, Tensor]:
    """Return which tokens share a phrase [B,T,T], and their positions in it [B,T].

    `separators` [B,T] is true at [CLS], "." and the like. A phrase ends with a separator. The first and the last token
    end none, so they and any tail stand alone.
    """
    index = torch.arange(separators.shape[1], device=separators.device)
    phrase = separators.int().cumsum(1) - separators.int()
    ends = separators & (index > 0) & (index < separators.shape[1] - 1)
    together = phrase[:, :, None] == phrase[:, None, :]
    together = together & (together & ends[:, None, :]).any(-1, keepdim=True)
    return together | (index[:, None] == index), (together & (index < index[:, None])).sum(-1)


class GroundingDinoForward(PaddedPyramidForward):
    _separator_ids: ClassVar[tuple[int, ...]]
    _takes_ready_masks: ClassVar[bool]

    input_proj_vision: nn.ModuleList
    text_backbone: nn.Module
    text_projection: nn.Module
    encoder: nn.Module
    decoder: nn.Module
    encoder_output_class_embed: nn.Module
    encoder_output_bbox_embed: nn.Module
    query_position_embeddings: nn.Embedding
    reference_points: nn.Embedding

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        module = sys.modules[stock.__module__]
        return super()._class_attributes(stock) | {
            "_separator_ids": tuple(module.SPECIAL_TOKENS),
            "_takes_ready_masks": not transformers.__version__.startswith("4."),
        }

    def _run(
        self,
        pixel_values: Tensor,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_mask: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **unused: Any,
    ) -> Any:
        text, is_text, same_phrase, places = self._encode_text(input_ids, token_type_ids, attention_mask)
        pyramid = self._pyramid(pixel_values, pixel_mask, self.input_proj_vision)
        shared = {
            "spatial_shapes": pyramid.shapes,  # not a tensor, because 4.55 loops over it
            "spatial_shapes_list": pyramid.shapes,
            "level_start_index": None,
            "valid_ratios": pyramid.valid_ratios,
            "output_attentions": output_attentions,
            "output_hidden_states": output_hidden_states,
            "return_dict": True,
        }
        encoded = self.encoder(
            vision_features=pyramid.features,
            vision_attention_mask=~pyramid.mask,
            vision_position_embedding=pyramid.positions,
            text_features=text,
            text_attention_mask=~is_text,
            text_self_attention_masks=~same_phrase,
            text_position_ids=places.float(),  # some 5.x releases round the embedding to this type
            **shared,
        )
        memory, text_memory = encoded.last_hidden_state_vision, encoded.last_hidden_state_text

        queries = self.query_position_embeddings.weight.expand(memory.shape[0], -1, -1)
        scores = box_logits = query_scores = None
        if self.config.two_stage:
            features, anchors = self._proposals(memory, ~pyramid.mask, pyramid.shapes)
            scores = self.encoder_output_class_embed(features, text_memory, is_text)
            box_logits = self.encoder_output_bbox_embed(features) + anchors
            best = self._runtime.backend.top_indices(scores.amax(-1), self.config.num_queries)
            references = select(box_logits, best).detach().sigmoid()
            query_scores = self.encoder_output_class_embed(queries, text, is_text)
        else:
            references = widen(self.reference_points.weight).expand(memory.shape[0], -1, -1).sigmoid()

        decoded = self.decoder(
            inputs_embeds=queries,
            vision_encoder_hidden_states=memory,
            vision_encoder_attention_mask=pyramid.mask,
            text_encoder_hidden_states=text_memory,
            text_encoder_attention_mask=~is_text,
            reference_points=references,
            **shared,
        )
        return self._output_class(
            last_hidden_state=decoded.last_hidden_state,
            init_reference_points=references,
            intermediate_hidden_states=decoded.intermediate_hidden_states,
            intermediate_reference_points=decoded.intermediate_reference_points,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            encoder_last_hidden_state_vision=memory,
            encoder_last_hidden_state_text=text_memory,
            encoder_vision_hidden_states=encoded.vision_hidden_states,
            encoder_text_hidden_states=encoded.text_hidden_states,
            encoder_attentions=encoded.attentions,
            enc_outputs_class=scores,
            enc_outputs_coord_logits=box_logits,
            encoder_logits=query_scores,
            encoder_pred_boxes=references if self.config.two_stage else None,
        )

    def _encode_text(
        self, input_ids: Tensor, token_type_ids: Tensor | None, attention_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        same_phrase, places = phrase_structure(torch.stack([input_ids == i for i in self._separator_ids]).any(0))
        is_text = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids

        limit = self.config.max_text_len
        input_ids, is_text, types, places = (t[:, :limit] for t in (input_ids, is_text.bool(), types, places))
        same_phrase = same_phrase[:, :limit, :limit]
        mask = same_phrase
        if self._takes_ready_masks:  # stock passes it as booleans, which eager attention would add to its scores
            mask = additive_mask(same_phrase[:, None], self.level_embed.dtype)
        hidden = self.text_backbone(input_ids, mask, types, places, return_dict=True).last_hidden_state
        return self.text_projection(hidden), is_text, same_phrase, places


class PhraseLoss(Override):
    """Runs the detector and its loss on padded labels, finding the prompt's phrases on the device, not the host."""

    _separator_ids: ClassVar[tuple[int, ...]]
    _output_class: ClassVar[Any]

    config: Any
    device: torch.device
    model: nn.Module
    class_embed: nn.ModuleList
    bbox_embed: nn.ModuleList
    loss_function: Callable[..., Any]

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        module = sys.modules[stock.__module__]
        output_class = next(kind for name, kind in vars(module).items() if name.endswith("DinoObjectDetectionOutput"))
        return {"_separator_ids": (*module.SPECIAL_TOKENS, 0), "_output_class": output_class}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = by_name(self, args, kwargs)
        labels, as_dict, input_ids = named.pop("labels", None), named.pop("return_dict", None), named.get("input_ids")
        if not isinstance(labels, Mapping) or not (self.config.return_dict if as_dict is None else as_dict):
            return super().forward(*args, **kwargs)
        assert input_ids is not None
        is_text = torch.ones_like(input_ids) if named.get("attention_mask") is None else named["attention_mask"]
        is_text = is_text.bool()[:, : self.config.max_text_len]
        outputs = self.model(**named, return_dict=True)
        references = [outputs.init_reference_points, *outputs.intermediate_reference_points.unbind(1)]
        logits, boxes, text = [], [], outputs.encoder_last_hidden_state_text
        for level, states in enumerate(outputs.intermediate_hidden_states.unbind(1)):
            logits.append(self.class_embed[level](states, text, is_text))
            boxes.append(moved_in_logits(self._runtime.backend, references[level], self.bbox_embed[level](states)))
        loss, terms, auxiliary = self.loss_function(
            *(logits[-1], labels, self.device, boxes[-1], self.config),
            *(self._phrase_of_each(input_ids[:, : is_text.shape[1]]), is_text),
            outputs_class=torch.stack(logits),
            outputs_coord=torch.stack(boxes),
            encoder_logits=outputs.encoder_logits,
            encoder_pred_boxes=outputs.encoder_pred_boxes,
        )
        own = {"loss": loss, "loss_dict": terms, "auxiliary_outputs": auxiliary, "input_ids": input_ids}
        passed_on = {field.name for field in dataclasses.fields(self._output_class)}
        inner = {name: value for name, value in outputs.items() if name in passed_on}
        return self._output_class(logits=logits[-1], pred_boxes=boxes[-1], **own, **inner)

    def _phrase_of_each(self, input_ids: Tensor) -> Tensor:
        """Return each token's phrase [B,T], counted from 0, or -1 for a separator."""
        separators = torch.stack([input_ids == i for i in self._separator_ids]).any(0)
        starts = ~separators & torch.cat([torch.zeros_like(separators[:, :1]), separators[:, :-1]], 1)
        return (starts.int().cumsum(1) - 1).masked_fill(separators, -1)
