"""The criterion of RT-DETR and RT-DETRv2, with transformers 5's behaviour. Terms are reported weighted."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_detr.losses import terms
from accel_detr.losses.criterion import Criterion, LossResult, name_terms
from accel_detr.losses.denoising import Layout
from accel_detr.losses.matching import Matcher, Matches, Targets
from accel_detr.losses.normalisers import Totals, add_up, count_matches
from accel_detr.reference.boxes import overlaps

#: Name -> [L,B,Q,...]. "logits" and "pred_boxes", and for D-FINE what its distribution losses need.
Layers = dict[str, Tensor]


class Part(NamedTuple):
    """The predictions, matches and counts of either the ordinary queries or the denoising ones."""

    layers: Layers
    matches: Matches
    counted: Tensor | None  # [Q]: the slots in use, if not all are
    totals: Totals
    prefix: str  # of its counts in `totals`

    def total(self, name: str) -> Tensor:
        return self.totals.values[self.prefix + name]


class VarifocalCriterion(Criterion):
    summary = "static-shape varifocal loss"

    def _queries(self, logits: Tensor, extras: dict[str, Any]) -> int:
        meta = extras.get("denoising_meta_values")
        return logits.shape[1] if meta is None else int(meta["dn_num_split"][1])

    def _compute(
        self,
        config: Any,
        targets: Targets,
        logits: Tensor,
        boxes: Tensor,
        layer_logits: Any,
        layer_boxes: Any,
        extras: dict[str, Any],
    ) -> LossResult:
        queries = self._queries(logits, extras)
        slots = logits.shape[1] - queries
        final = {"logits": logits[:, slots:], "pred_boxes": self._bounded(boxes[:, slots:])}
        counts = count_matches(targets.counts, queries)
        # Every rank must reduce the same counts, also one that got no denoising queries from transformers' generator.
        counts |= {f"dn_{name}": torch.zeros_like(count) for name, count in counts.items()}
        auxiliary, decoder, layout = None, {}, None
        if config.auxiliary_loss:
            decoder = self._decoder_layers(layer_logits, layer_boxes, extras)
            ordinary = {name: values[:, :, slots:] for name, values in decoder.items()}
            auxiliary = self._auxiliary_outputs(ordinary)
            auxiliary.append(
                {"logits": extras["enc_topk_logits"], "pred_boxes": self._bounded(extras["enc_topk_bboxes"])}
            )
            if slots:
                layout = Layout.of(targets.counts, slots, config.num_denoising)
                positives = (targets.counts * layout.groups).sum()
                others = len(logits) * layout.used.sum() - positives
                counts |= {"dn_boxes": positives, "dn_matched": positives, "dn_unmatched": others}

        # The decoder's earlier layers, the encoder, and last the final layer.
        sets = [*(auxiliary or []), final]
        stacked = {name: torch.stack([predictions[name] for predictions in sets]) for name in final}
        focal = (config.matcher_alpha, config.matcher_gamma) if config.use_focal_loss else None
        matcher = Matcher(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost, focal)
        scores = stacked["logits"] if focal else stacked["logits"].detach().softmax(-1)
        index = matcher.assign(scores, stacked["pred_boxes"], targets, self.solve)
        shared = self._shared_targets(config, index)
        if shared is not None:
            matched = (shared >= 0).sum()
            counts |= {"shared_boxes": matched, "shared_matched": matched, "shared_unmatched": (shared < 0).sum()}
        totals = add_up(counts, logits.dtype, self.across_ranks)
        if auxiliary is not None:
            stacked = self._extra_layers(ordinary, len(sets) - 2) | stacked
        part = for_boxes = Part(stacked, targets.for_queries(index), None, totals, "")
        if shared is not None:
            for_boxes = part._replace(matches=targets.for_queries(shared.expand_as(index)), prefix="shared_")
        values = self._terms(config, part, for_boxes)
        named = name_terms(values, [*(f"_aux_{i}" for i in range(len(sets) - 1)), ""])
        sums = list(values.values())

        if layout is not None:
            count = min(len(stack) for stack in decoder.values())
            noisy = {name: stack[:, :, :slots] for name, stack in decoder.items()}
            layers = self._extra_layers(noisy, count) | {name: noisy[name][:count] for name in final}
            matches = targets.for_queries(layout.target_of_query.expand(count, -1, -1))
            part = Part(layers, matches, layout.used, totals, "dn_")
            values = self._terms(config, part, part)
            named |= name_terms(values, [f"_dn_{i}" for i in range(count)])
            sums += values.values()
        return torch.cat(sums).sum(), named, auxiliary

    def _terms(self, config: Any, part: Part, for_boxes: Part) -> dict[str, Tensor]:
        """Return the weighted loss terms by name: classification from `part`, and the rest from `for_boxes`.

        The two differ at most in their matches and the counts of those.
        """
        boxes, logits = part.layers["pred_boxes"], part.layers["logits"]
        l1, giou, iou = terms.box_terms(boxes, for_boxes.matches)
        own_iou = iou if part is for_boxes else overlaps(boxes.detach(), part.matches.boxes)[0]
        name, weight, scores = self._classification(config, part, own_iou)
        per_box = part.totals.divisor(for_boxes.total("boxes"))
        return {
            name: weight * scores.of(logits) / part.totals.divisor(part.total("boxes")),
            "loss_bbox": config.weight_loss_bbox * l1 / per_box,
            "loss_giou": config.weight_loss_giou * giou / per_box,
        } | self._extra_terms(config, for_boxes, iou)

    def _classification(self, config: Any, part: Part, iou: Tensor) -> tuple[str, float, terms.Sums]:
        """Return the classification term's name, its weight and its sums."""
        alpha, gamma = config.focal_loss_alpha, config.focal_loss_gamma
        sums = terms.varifocal(part.layers["logits"], part.matches, iou, alpha, gamma, part.counted)
        return "loss_vfl", config.weight_loss_vfl, sums

    def _shared_targets(self, config: Any, index: Tensor) -> Tensor | None:
        """Return the one matching [B,Q] that the box terms of all layers use, or None if each uses its own.

        `index` [L,B,Q] has each layer's own.
        """
        return None

    def _decoder_layers(self, logits: Tensor, boxes: Tensor, extras: dict[str, Any]) -> Layers:
        return {"logits": logits.transpose(0, 1), "pred_boxes": self._bounded(boxes).transpose(0, 1)}

    def _auxiliary_outputs(self, decoder: Layers) -> list[dict[str, Tensor]]:
        earlier = min(len(stack) for stack in decoder.values()) - 1
        return [{name: stack[layer] for name, stack in decoder.items()} for layer in range(earlier)]

    def _bounded(self, boxes: Tensor) -> Tensor:
        return boxes

    def _extra_layers(self, decoder: Layers, count: int) -> Layers:
        """Return the tensors that `_extra_terms` needs for the first `count` layers."""
        return {}

    def _extra_terms(self, config: Any, part: Part, iou: Tensor) -> dict[str, Tensor]:
        return {}
