"""The loss of the Grounding DINOs. Its terms are reported unweighted."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel_detr.errors import InputError
from accel_detr.losses import terms
from accel_detr.losses.criterion import Criterion, LossResult
from accel_detr.losses.matching import Matcher, Targets, focal_cost
from accel_detr.losses.normalisers import add_up
from accel_detr.losses.prediction_sets import FOCAL_COST, PredictionSets, cardinality_error


@dataclass
class _PhraseMatcher(Matcher):
    #: [B,T,tokens]: each target's share of each token.
    shares: Any = None

    def class_costs(self, logits: Tensor, targets: Targets) -> Tensor:
        return self.shares @ focal_cost(logits, *FOCAL_COST).mT


class PhraseCriterion(Criterion):
    """The loss of the Grounding DINOs. A label's class is the index of a phrase in its image's prompt."""

    summary = "static-shape token-level focal loss"

    def __call__(self, *arguments: Any, **extras: Any) -> LossResult:
        """Compute the loss, with two more positional arguments after the config.

        They are each token's phrase [B,tokens], or -1, and which tokens are text [B,tokens]. transformers' own forms of
        the two are taken too, and read on the host.
        """
        phrases, is_text = arguments[5:]
        if not isinstance(phrases, Tensor):  # for each image [phrases,max_text_len], and [B,Q,max_text_len]
            tokens = int(is_text[:, 0].any(0).nonzero().max()) + 1
            numbered = [(torch.arange(1, len(rows) + 1, device=rows.device)[:, None] * rows).sum(0) for rows in phrases]
            phrases, is_text = torch.stack(numbered)[:, :tokens] - 1, is_text[:, 0, :tokens]
        return super().__call__(*arguments[:5], phrases=phrases, is_text=is_text, **extras)

    @staticmethod
    def classes_of(config: Any) -> int:
        return config.max_text_len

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
        phrases, is_text = extras["phrases"], extras["is_text"][:, None]
        proposals = (extras["encoder_logits"], extras["encoder_pred_boxes"]) if config.two_stage else None
        sets = PredictionSets.of(config, (logits, boxes), (layer_logits, layer_boxes), proposals)
        every_logit = torch.cat([part[..., : phrases.shape[1]] for part in sets.logits])
        tokens = (phrases[:, None] == targets.classes[..., None]).to(logits.dtype)
        lengths = tokens.sum(-1, keepdim=True)
        is_real = torch.arange(lengths.shape[1], device=logits.device) < targets.counts[:, None]
        is_unnamed = (is_real & (lengths[..., 0] == 0)).any()
        if targets.faulty is None and is_unnamed:  # None: the labels are on the host
            raise InputError(
                "A label's class is past the last phrase of its prompt. Classes count the phrases, from 0."
            )

        costs = config.class_cost, config.bbox_cost, config.giou_cost
        matches = _PhraseMatcher(*costs, shares=tokens / lengths.clamp(min=1))(
            every_logit, sets.boxes, targets, self.solve
        )
        is_own = (matches.classes[..., None] == phrases[:, None]) & matches.matched[..., None]
        totals = add_up({"boxes": targets.counts.sum()}, logits.dtype, self.across_ranks)
        per_box = totals.divisor(totals.values["boxes"]).masked_fill(is_unnamed, torch.nan)
        l1, giou, _ = terms.box_terms(sets.boxes, matches)
        values = {
            "loss_ce": terms.token_focal(every_logit, is_own, is_text, config.focal_alpha).of(every_logit) / per_box,
            "loss_bbox": l1 / per_box,
            "loss_giou": giou / per_box,
            "cardinality_error": cardinality_error(every_logit, targets),
        }
        return sets.result(config, 2.0, values)
