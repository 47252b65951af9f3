"""The criteria of DETR and of its descendants with sigmoid scores. Terms are reported unweighted."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.losses import terms
from accel_detr.losses.criterion import Criterion, LossResult, name_terms
from accel_detr.losses.matching import Matcher, Matches, Targets
from accel_detr.losses.normalisers import Totals, add_up, count_matches


class CrossEntropyCriterion(Criterion):
    """DETR and Table Transformer."""

    summary = "static-shape cross-entropy loss"
    _focal_cost: tuple[float, float] | None = None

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
        # The earlier layers, and last the final one, which some models compute apart from the stack.
        every_logit, boxes, auxiliary = logits.detach()[None], boxes[None], None
        if config.auxiliary_loss:
            earlier = range(len(layer_logits) - 1)
            auxiliary = [{"logits": layer_logits[i], "pred_boxes": layer_boxes[i]} for i in earlier]
        if auxiliary:
            every_logit, boxes = (
                torch.cat([layer_logits.detach()[:-1], every_logit]),
                torch.cat([layer_boxes[:-1], boxes]),
            )

        totals = add_up(count_matches(targets.counts, logits.shape[1]), logits.dtype, self.across_ranks)
        scores = self._scores(every_logit)
        matcher = Matcher(config.class_cost, config.bbox_cost, config.giou_cost, self._focal_cost)
        matches = matcher(scores, boxes, targets, self.solve)
        sums, divisor = self._classification(config, scores, matches, totals)
        classification = sums.of(logits[None])
        if auxiliary:
            classification = torch.cat([sums.of(layer_logits)[:-1], classification])

        per_box = totals.divisor(totals.values["boxes"])
        l1, giou, _ = terms.box_terms(boxes, matches)
        values = {
            "loss_ce": classification / divisor,
            "loss_bbox": l1 / per_box,
            "loss_giou": giou / per_box,
            "cardinality_error": (self._is_object(every_logit).sum(-1) - targets.counts).abs().float().mean(-1),
        }
        loss = (
            values["loss_ce"]
            + config.bbox_loss_coefficient * values["loss_bbox"]
            + config.giou_loss_coefficient * values["loss_giou"]
        )
        return loss.sum(), name_terms(values, [*(f"_{i}" for i in range(len(boxes) - 1)), ""]), auxiliary

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def _classification(
        self, config: Any, scores: Tensor, matches: Matches, totals: Totals
    ) -> tuple[terms.Sums, Tensor]:
        """The sums, and what they are divided by."""
        weight = totals.values["matched"] + config.eos_coefficient * totals.values["unmatched"]
        return terms.cross_entropy(scores, matches, config.eos_coefficient), totals.divisor(weight, least=1e-12)

    def _is_object(self, logits: Tensor) -> Tensor:
        return logits[..., :-1].amax(-1) >= logits[..., -1]


class FocalCriterion(CrossEntropyCriterion):
    """Conditional, DAB- and Deformable DETR."""

    summary = "static-shape focal loss"
    _focal_cost = (0.25, 2.0)  # whatever config.focal_alpha says, as in transformers

    def _scores(self, logits: Tensor) -> Tensor:
        return logits

    def _classification(
        self, config: Any, scores: Tensor, matches: Matches, totals: Totals
    ) -> tuple[terms.Sums, Tensor]:
        return terms.focal(scores, matches, config.focal_alpha), totals.divisor(totals.values["boxes"])

    def _is_object(self, logits: Tensor) -> Tensor:
        return logits.amax(-1).sigmoid() > 0.5
