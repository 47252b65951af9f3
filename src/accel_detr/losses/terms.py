"""The loss terms. Each takes [L,B,Q,...] predictions and returns [L] sums, not yet normalised."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from accel_detr.losses.matching import Matches
from accel_detr.reference.boxes import overlaps


class Sums(NamedTuple):
    """A classification loss with its gradient, worked out by hand on detached logits.

    Logits are the only large tensor in a loss, and autograd makes three times as many passes over them.
    """

    values: Tensor  # [L]
    gradient: Tensor  # [L,B,Q,C]

    def of(self, logits: Tensor) -> Tensor:
        """The last `len(logits)` values, as a differentiable function of `logits`."""
        count = len(logits)
        return _KnownGradient.apply(logits, self.values[-count:], self.gradient[-count:])


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, sums: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return sums.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * upstream[:, None, None, None], None, None


def _total(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def box_terms(boxes: Tensor, matches: Matches) -> tuple[Tensor, Tensor, Tensor]:
    """The L1 and GIoU sums, and each query's IoU with its target [L,B,Q], which has no gradient.

    Unmatched queries are multiplied by 0 and not left out, so that a diverged box still shows in the loss.
    """
    iou, giou = overlaps(boxes, matches.boxes)
    matched = matches.matched.to(boxes.dtype)
    return _total((boxes - matches.boxes).abs() * matched[..., None]), _total((1 - giou) * matched), iou.detach()


class Softmax(NamedTuple):
    """With one exponential, where log_softmax and then exp take two. The last class is the background."""

    logits: Tensor
    probabilities: Tensor
    log_total: Tensor  # [L,B,Q,1], less `peak`
    peak: Tensor
    finds_object: Tensor  # [L,B,Q]

    @classmethod
    def of(cls, logits: Tensor) -> "Softmax":
        best, background = logits[..., :-1].amax(-1, keepdim=True), logits[..., -1:]
        peak = torch.maximum(best, background)
        powers = (logits - peak).exp_()
        total = powers.sum(-1, keepdim=True)
        return cls(logits, powers.mul_(total.reciprocal()), total.log(), peak, (best >= background)[..., 0])


def cross_entropy(softmax: Softmax, matches: Matches, background_weight: float) -> Sums:
    """Overwrites the probabilities."""
    unmatched = ~matches.matched[..., None]
    classes = matches.classes[..., None].masked_fill(unmatched, softmax.logits.shape[-1] - 1)
    weights = torch.ones_like(softmax.peak).masked_fill(unmatched, background_weight)
    own = softmax.logits.gather(-1, classes) - softmax.peak - softmax.log_total
    return Sums(-_total(own * weights), softmax.probabilities.scatter_(-1, classes, own.expm1()).mul_(weights))


def focal(logits: Tensor, matches: Matches, alpha: float) -> Sums:
    """Sigmoid focal loss with gamma 2. A negative alpha weights objects and background alike."""
    object_weight, background_weight = (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)

    def as_background(x: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """p^2 softplus(x), and its derivative p^2 (p + 2 (1 - p) softplus(x))."""
        p, loss = x.sigmoid(), F.softplus(x)
        loss.mul_(p).mul_(p).mul_(weight)
        slope = loss.addcmul(loss, p, value=-1).mul_(2)
        return loss, slope.add_(p.pow_(3), alpha=weight)

    own = logits.detach().gather(-1, matches.classes[..., None])
    own_loss, own_slope = as_background(-own, object_weight)
    return _with_objects(matches, as_background(logits.detach(), background_weight), (own_loss, -own_slope))


def varifocal(
    logits: Tensor, matches: Matches, iou: Tensor, alpha: float, gamma: float, counted: Tensor | None
) -> Sums:
    """A matched query should score its IoU. `counted` [Q] leaves unused denoising slots out."""
    x, iou = logits.detach(), iou[..., None]
    own = x.gather(-1, matches.classes[..., None])
    objects = iou * (F.softplus(own) - iou * own), iou * (own.sigmoid() - iou)
    p = x.sigmoid()
    weight = p.pow(gamma).mul_(alpha if counted is None else alpha * counted[:, None].to(x.dtype))  # has no gradient
    return _with_objects(matches, (F.softplus(x).mul_(weight), p.mul_(weight)), objects)


def _with_objects(matches: Matches, background: tuple[Tensor, Tensor], objects: tuple[Tensor, Tensor]) -> Sums:
    """Sums (loss, slope) as if all were background [L,B,Q,C], with those of matched classes [L,B,Q,1] put in."""
    classes, matched = matches.classes[..., None], matches.matched[..., None]
    loss, slope = (
        dense.scatter_(-1, classes, torch.where(matched, own, dense.gather(-1, classes)))
        for dense, own in zip(background, objects, strict=True)
    )
    return Sums(_total(loss), slope)
