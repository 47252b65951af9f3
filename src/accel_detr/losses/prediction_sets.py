"""What the losses of LW-DETR and Grounding DINO share: sigmoid scores, and proposals that get a loss too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel_detr.losses.criterion import LossResult, name_terms
from accel_detr.losses.matching import Targets

FOCAL_COST = (0.25, 2.0)  # whatever config.focal_alpha says, as in transformers


@dataclass
class PredictionSets:
    """The stacked predictions of the decoder's earlier layers, its final one, and the proposals."""

    logits: list[Tensor]  # each [n,B,Q,C]
    boxes: Tensor  # [L,B,Q,4]
    suffixes: list[str]
    auxiliary: list[dict[str, Tensor]] | None

    @classmethod
    def of(cls, config: Any, final: tuple[Tensor, Tensor], layers: Any, proposals: Any) -> "PredictionSets":
        """Stack the predictions. `final`, `layers` and `proposals` are each a pair of logits and boxes."""
        parts, suffixes, auxiliary = [[tensor[None] for tensor in final]], [""], None
        if config.auxiliary_loss:
            auxiliary = [{"logits": layers[0][i], "pred_boxes": layers[1][i]} for i in range(len(layers[0]) - 1)]
        if auxiliary:
            parts.insert(0, [stack[:-1] for stack in layers])
            suffixes = [*(f"_{i}" for i in range(len(auxiliary))), ""]
        if proposals is not None:
            parts.append([tensor[None] for tensor in proposals])
            suffixes.append("_enc")
        return cls([logits for logits, _ in parts], torch.cat([boxes for _, boxes in parts]), suffixes, auxiliary)

    def result(self, config: Any, class_weight: float, values: dict[str, Tensor]) -> LossResult:
        loss = (
            class_weight * values["loss_ce"]
            + config.bbox_loss_coefficient * values["loss_bbox"]
            + config.giou_loss_coefficient * values["loss_giou"]
        )
        return loss.sum(), name_terms(values, self.suffixes), self.auxiliary


def cardinality_error(logits: Tensor, targets: Targets) -> Tensor:
    return ((logits.detach().amax(-1).sigmoid() > 0.5).sum(-1) - targets.counts).abs().float().mean(-1)
