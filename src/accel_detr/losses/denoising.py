"""Contrastive denoising queries in a fixed number of slots.

transformers lays out groups of [positives | negatives], each half as long as the batch's largest box count, for as
many groups as fit `num_denoising`. The same layout is worked out here on the device. The slots that it leaves over are
hidden from every other query and from the loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_detr.losses.matching import Targets
from accel_detr.reference.boxes import corners


class Layout(NamedTuple):
    group: Tensor  # [N]
    target: Tensor  # [N]: which of an image's boxes the slot holds
    negative: Tensor  # [N]
    used: Tensor  # [N]
    occupied: Tensor  # [B,N]: used, and the image has that box
    groups: Tensor  # [1]: how many are used; 0 for a batch without boxes

    @classmethod
    def of(cls, counts: Tensor, slots: int, num_denoising: int) -> "Layout":
        most = counts.amax(0, keepdim=True)  # not a scalar: lazy devices compile scalars of 0 and 1 in as constants
        half = most.clamp(min=1)
        groups = (torch.full_like(half, num_denoising) // half).clamp(min=1) * (most > 0)
        slot = torch.arange(slots, device=counts.device)
        group, target = slot // (2 * half), slot % half
        used = group < groups
        return cls(group, target, slot // half % 2 == 1, used, used & (target < counts[:, None]), groups)

    @property
    def target_of_query(self) -> Tensor:
        """Return each slot's target [B,N]: for a positive, the box that it was made from, and otherwise -1."""
        return self.target.expand_as(self.occupied).masked_fill(self.negative | ~self.occupied, -1)


class DenoisingGroup(NamedTuple):
    queries: Tensor  # [B,N,D]
    box_logits: Tensor  # [B,N,4]
    attention_mask: Tensor  # [N+Q,N+Q], additive
    meta: dict[str, Any]


def make_denoising_group(targets: Targets, config: Any, embed: Callable[[Tensor], Tensor]) -> DenoisingGroup:
    slots = 2 * max(config.num_denoising, targets.classes.shape[1])
    layout = Layout.of(targets.counts, slots, config.num_denoising)
    empty = ~layout.occupied
    classes = targets.classes.index_select(1, layout.target)
    boxes = targets.boxes.index_select(1, layout.target).masked_fill(empty[..., None], 0)

    draws = torch.rand(*classes.shape, 2, device=boxes.device)
    random_classes = (draws[..., 0] * config.num_labels).long().clamp(max=config.num_labels - 1)
    classes = torch.where(draws[..., 1] < config.label_noise_ratio / 2, random_classes, classes)
    noisy = _jitter(boxes, layout.negative, config.box_noise_scale)

    return DenoisingGroup(
        embed(classes.masked_fill(empty, config.num_labels)),
        (noisy.clamp(min=1e-5) / (1 - noisy).clamp(min=1e-5)).log(),
        _attention_mask(layout.group, config.num_queries),
        {"dn_num_split": [slots, config.num_queries], "dn_num_group": layout.groups},
    )


def _jitter(boxes: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Return noisy boxes.

    Each edge moves by up to half the box's size, or for a negative by between a half and the whole, times `scale`.
    """
    reach = torch.rand_like(boxes) + negative[:, None]
    sign = 2 * (torch.rand_like(boxes) < 0.5) - 1
    edges = corners(boxes) + sign * reach * (0.5 * scale * boxes[..., 2:]).repeat(1, 1, 2)
    low, high = edges[..., :2].clamp(0, 1), edges[..., 2:].clamp(0, 1)
    return torch.cat([(low + high) / 2, high - low], -1).clamp(0, 1)


def _attention_mask(group: Tensor, queries: int) -> Tensor:
    """Return the additive mask in which all see the ordinary queries, and only its own group sees a denoising query."""
    group = torch.cat([group, group.new_full((queries,), -1)])
    hidden = (group[:, None] != group) & (group >= 0)
    return torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, torch.finfo(torch.float32).min)
