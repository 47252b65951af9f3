"""D-FINE's criterion: RT-DETR's, plus two losses on the distributions over each box edge's position."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.losses.matching import Matches
from accel_detr.losses.rt_detr import Layers, Part, VarifocalCriterion
from accel_detr.reference.boxes import corners

_TEMPERATURE = 5


class DFineCriterion(VarifocalCriterion):
    """D-FINE's loss: RT-DETR's, plus fine-grained localisation (FGL) and distillation (DDF).

    The model stacks one more layer of logits and boxes (its pre-head's, in front) than of distributions. transformers
    pairs the stacks from the front all the same, and so does this, to give the same loss.
    """

    summary = "static-shape varifocal and distribution losses"

    def _bounded(self, boxes: Tensor) -> Tensor:
        return boxes.clamp(0, 1)

    def _decoder_layers(self, logits: Tensor, boxes: Tensor, extras: dict[str, Any]) -> Layers:
        return super()._decoder_layers(logits, boxes, extras) | {
            "pred_corners": extras["predicted_corners"].transpose(0, 1),
            "ref_points": extras["initial_reference_points"].transpose(0, 1),
        }

    def _auxiliary_outputs(self, decoder: Layers) -> list[dict[str, Tensor]]:
        return [layer | _teacher(decoder) for layer in super()._auxiliary_outputs(decoder)]

    def _extra_layers(self, decoder: Layers, count: int) -> Layers:
        return {name: decoder[name][:count] for name in ("pred_corners", "ref_points")} | _teacher(decoder)

    def _extra_terms(self, config: Any, part: Part, iou: Tensor) -> dict[str, Tensor]:
        count = len(part.layers.get("pred_corners", ()))
        if not count:
            return {}
        matches, iou = part.matches.layers(slice(count)), iou[:count]
        edges = part.layers["pred_corners"].unflatten(-1, (4, config.max_num_bins + 1))  # [L,B,Q,4,bins]
        localisation = _localisation(config, edges, part.layers["ref_points"].detach(), matches, iou)
        return {
            "loss_fgl": config.weight_loss_fgl * localisation / part.totals.divisor(part.total("boxes")),
            "loss_ddf": config.weight_loss_ddf * _distillation(edges, matches, iou, part),
        }


def _teacher(decoder: Layers) -> Layers:
    return {"teacher_corners": decoder["pred_corners"][-1], "teacher_logits": decoder["logits"][-1]}


def _bin_positions(config: Any, like: Tensor) -> Tensor:
    """Return the offsets that the bins stand for: dense near 0, and twice the range at both ends."""
    reach, half = abs(config.up * config.reg_scale), config.max_num_bins // 2
    steps = torch.arange(-half, half + 1, dtype=like.dtype, device=like.device)
    growth = ((reach + 1) ** (2 / (config.max_num_bins - 2))) ** steps.abs() - 1
    return steps.sign() * growth.masked_fill(steps.abs() == half, 2 * reach)


def _localisation(config: Any, edges: Tensor, references: Tensor, matches: Matches, iou: Tensor) -> Tensor:
    """Return the FGL sums: cross-entropy with the two bins around each true edge.

    It is shared between the two by nearness, and weighted by IoU.
    """
    scale, box = abs(config.reg_scale), corners(matches.boxes)
    centre, unit = references[..., :2], (references[..., 2:] / scale + 1e-16).repeat(1, 1, 1, 2)
    offsets = torch.cat([centre - box[..., :2], box[..., 2:] - centre], -1) / unit - 0.5 * scale

    positions = _bin_positions(config, edges)
    lower = ((positions <= offsets[..., None]).sum(-1) - 1).clamp(0, config.max_num_bins - 1)
    pair = torch.stack([lower, lower + 1], -1)
    around = positions.index_select(0, pair.flatten()).view(pair.shape)
    upper_share = ((offsets - around[..., 0]) / (around[..., 1] - around[..., 0])).clamp(0, 1)
    shares = torch.stack([1 - upper_share, upper_share], -1) * (iou * matches.matched)[..., None, None]
    return -(edges.log_softmax(-1).gather(-1, pair) * shares).flatten(1).sum(1)


def _distillation(edges: Tensor, matches: Matches, iou: Tensor, part: Part) -> Tensor:
    """Return the DDF loss: the KL divergence from the last layer's distributions.

    It is averaged over matched and unmatched queries apart, then blended.
    """
    teacher = (part.layers["teacher_corners"].detach().unflatten(-1, edges.shape[-2:]) / _TEMPERATURE).log_softmax(-1)
    divergence = (teacher.exp() * (teacher - (edges / _TEMPERATURE).log_softmax(-1))).sum(-1).mean(-1)  # [L,B,Q]
    confidence = part.layers["teacher_logits"].detach().amax(-1).sigmoid()
    unmatched = ~matches.matched if part.counted is None else ~matches.matched & part.counted

    def weighted_mean(weights: Tensor, total: Tensor) -> Tensor:
        return total.sqrt() * (divergence * weights).flatten(1).sum(1) / part.totals.divisor(total)

    objects, background = part.total("matched"), part.total("unmatched")
    blend = weighted_mean(iou * matches.matched, objects) + weighted_mean(confidence * unmatched, background)
    return _TEMPERATURE**2 * blend / (objects.sqrt() + background.sqrt()).clamp(min=1)
