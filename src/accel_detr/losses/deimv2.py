"""DEIMv2's criterion: D-FINE's, with MAL for the scores, and boxes that learn from the matches of all layers."""

from typing import Any

from torch import Tensor

from accel_detr.losses import terms
from accel_detr.losses.d_fine import DFineCriterion
from accel_detr.losses.rt_detr import Part

_MOST_TARGETS = 2**20


class Deimv2Criterion(DFineCriterion):
    summary = "static-shape matchability-aware and distribution losses"

    def _classification(self, config: Any, part: Part, iou: Tensor) -> tuple[str, float, terms.Sums]:
        alpha, gamma = 1.0 if config.mal_alpha is None else config.mal_alpha, config.focal_loss_gamma
        sums = terms.matchability_aware(part.layers["logits"], part.matches, iou, alpha, gamma, part.counted)
        return "loss_mal", config.weight_loss_mal, sums

    def _shared_targets(self, config: Any, index: Tensor) -> Tensor | None:
        """Return for each query the target that most layers gave it, or None without `use_dense_one_to_one`.

        Among equals, the first target wins.
        """
        if not config.use_dense_one_to_one:
            return None
        votes = ((index[:, None] == index) & (index >= 0)).sum(1)
        best = (votes * _MOST_TARGETS - index.clamp(min=0)).amax(0)
        return (-best % _MOST_TARGETS).masked_fill(best == 0, -1)
