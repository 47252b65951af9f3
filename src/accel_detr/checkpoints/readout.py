"""Turns a model's outputs into a fixed number of candidates, on its device. Also builds text prompts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import without_autocast
from accel_detr.errors import InputError, UnsupportedModelError
from accel_detr.models.families import FAMILIES
from accel_detr.models.forwards.common import select
from accel_detr.reference.boxes import corners

_CLIP_TOKENS = 77


class Readout:
    """For models with fixed classes."""

    #: Above this IoU, the less confident of two boxes of one class is dropped. None keeps all.
    overlap_limit: float | None = None
    #: The model's outputs that are read.
    outputs: tuple[str, ...] = ("logits", "pred_boxes")
    #: How many candidates are taken from a model whose processor takes its best 100.
    least_candidates = 100

    def __init__(self, model: Any) -> None:
        self.names: dict[int, str] = {int(number): str(name) for number, name in model.config.id2label.items()}
        self._scoring = FAMILIES[model.config.model_type].scoring

    def text_inputs(self, batch: int) -> dict[str, Tensor]:
        return {}

    def __call__(self, outputs: Any) -> Tensor:
        """[B,K,6]: the corners as fractions of the picture, the score and the class."""
        with without_autocast(next(iter(outputs.values())).device):
            boxes, scores, classes = self._candidates(outputs)
            return torch.cat([corners(boxes.float()), scores[..., None], classes[..., None].float()], -1)

    def _candidates(self, outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        if self._scoring == "softmax":
            return outputs["pred_boxes"], *outputs["logits"].float().softmax(-1)[..., :-1].max(-1)
        count = max(100, self.least_candidates) if self._scoring == "top 100" else None
        return _best_pairs(outputs["logits"], outputs["pred_boxes"], count)


def _best_pairs(logits: Tensor, boxes: Tensor, count: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Of query and class; by default as many as there are queries."""
    _, queries, classes = logits.shape
    scores, index = logits.float().sigmoid().flatten(1).topk(min(count or queries, queries * classes))
    return select(boxes, index // classes), scores, index % classes


class PhraseReadout(Readout):
    """Grounding DINO. Each query gets the phrase that holds its best token."""

    def __init__(self, model: Any, tokenizer: Any, phrases: Sequence[str]) -> None:
        self.names = dict(enumerate(phrases))
        tokens, owners = [tokenizer.cls_token_id], [-1]
        for number, phrase in enumerate(phrases):
            words = tokenizer(phrase.lower(), add_special_tokens=False)["input_ids"]
            tokens += [*words, tokenizer.convert_tokens_to_ids(".")]
            owners += [*[number] * len(words), -1]
        if len(tokens) >= model.config.max_text_len:
            raise InputError(
                f"These {len(phrases)} phrases make {len(tokens) + 1} tokens, and the model takes "
                f"{model.config.max_text_len}. Use fewer in one run."
            )
        self._tokens = torch.tensor([[*tokens, tokenizer.sep_token_id]]).to(model.device)
        self._owners = torch.tensor(owners, dtype=torch.float32).to(model.device)

    def text_inputs(self, batch: int) -> dict[str, Tensor]:
        tokens = self._tokens.repeat(batch, 1)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def _candidates(self, outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        by_token = outputs["logits"][..., : len(self._owners)].float().sigmoid()
        scores, token = by_token.masked_fill(self._owners < 0, -1).max(-1)
        return outputs["pred_boxes"], scores, self._owners.index_select(0, token.flatten()).view(token.shape)


class OmDetReadout(Readout):
    overlap_limit = 0.5
    outputs = ("decoder_class_logits", "decoder_coord_logits")

    def __init__(self, model: Any, tokenizer: Any, phrases: Sequence[str]) -> None:
        self.names = dict(enumerate(phrases))
        options = {"padding": "max_length", "truncation": True, "max_length": _CLIP_TOKENS, "return_tensors": "pt"}
        self._inputs = {"classes_structure": torch.tensor([len(phrases)]).to(model.device)}
        for kind, text in (("classes", list(phrases)), ("tasks", [f"Detect {', '.join(phrases)}."])):
            encoded = tokenizer(text, **options)
            self._inputs |= {f"{kind}_{key}": encoded[key].to(model.device) for key in ("input_ids", "attention_mask")}

    def text_inputs(self, batch: int) -> dict[str, Tensor]:
        return {name: torch.cat([tensor] * batch) for name, tensor in self._inputs.items()}

    def _candidates(self, outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _best_pairs(outputs["decoder_class_logits"], outputs["decoder_coord_logits"], None)


PROMPTED = {"phrases": PhraseReadout, "phrases with NMS": OmDetReadout}


def scoring_of(model: Any) -> str:
    """How the model's scores are read. Raises if it is no detector."""
    family = FAMILIES[model.config.model_type]
    heads = (family.model_class, f"{family.prefix}ForSegmentation")
    if family.task != "ForObjectDetection" or not any(kind.__name__ in heads for kind in type(model).__mro__):
        raise UnsupportedModelError(f"{type(model).__name__} does not detect boxes. Use a ...ForObjectDetection model.")
    return family.scoring
