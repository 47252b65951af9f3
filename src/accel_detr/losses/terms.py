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
        """Return the last `len(logits)` values, as a differentiable function of `logits`."""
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
    """Return the L1 and GIoU sums, and each query's IoU with its target [L,B,Q], which has no gradient.

    Unmatched queries are multiplied by 0 and not left out, so that a diverged box still shows in the loss.
    """
    iou, giou = overlaps(boxes, matches.boxes)
    matched = matches.matched.to(boxes.dtype)
    return _total((boxes - matches.boxes).abs() * matched[..., None]), _total((1 - giou) * matched), iou.detach()


class Softmax(NamedTuple):
    """A softmax and the parts of its logarithm. The last class is the background.

    It takes one exponential, where log_softmax and then exp take two.
    """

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
    """Return the weighted cross-entropy. Its gradient overwrites `softmax.probabilities`."""
    unmatched = ~matches.matched[..., None]
    classes = matches.classes[..., None].masked_fill(unmatched, softmax.logits.shape[-1] - 1)
    weights = torch.ones_like(softmax.peak).masked_fill(unmatched, background_weight)
    own = softmax.logits.gather(-1, classes) - softmax.peak - softmax.log_total
    return Sums(-_total(own * weights), softmax.probabilities.scatter_(-1, classes, own.expm1()).mul_(weights))


def _as_background(x: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Return the focal loss of logits as background, and its derivative, both times `weight`.

    With p = sigmoid(x), they are p^2 softplus(x) and p^2 (p + 2 (1 - p) softplus(x)).
    """
    p, loss = x.sigmoid(), F.softplus(x)
    loss.mul_(p).mul_(p).mul_(weight)
    slope = loss.addcmul(loss, p, value=-1).mul_(2)
    return loss, slope.add_(p.pow_(3), alpha=weight)


def _focal_weights(alpha: float) -> tuple[float, float]:
    """Return the weights of objects and of background. A negative alpha weights them alike."""
    return (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)


def focal(logits: Tensor, matches: Matches, alpha: float) -> Sums:
    """Return the sigmoid focal loss with gamma 2."""
    object_weight, background_weight = _focal_weights(alpha)
    own = logits.detach().gather(-1, matches.classes[..., None])
    own_loss, own_slope = _as_background(-own, object_weight)
    return _with_objects(matches, _as_background(logits.detach(), background_weight), (own_loss, -own_slope))


def token_focal(logits: Tensor, is_own: Tensor, is_text: Tensor, alpha: float) -> Sums:
    """Return `focal` for queries that should score on every token of their phrase.

    Padding, which is -inf, is left out.
    """
    object_weight, background_weight = _focal_weights(alpha)
    sign = is_own.to(logits.dtype).mul_(-2).add_(1)
    loss, slope = _as_background((logits.detach() * sign).masked_fill_(~is_text, 0), 1.0)
    # The background's weight where the sign is 1, and minus the objects' where it is -1.
    middle, reach = (background_weight - object_weight) / 2, (background_weight + object_weight) / 2
    weight = sign.mul_(reach).add_(middle).mul_(is_text)
    return Sums(_total(loss.mul_(weight).abs_()), slope.mul_(weight))


def iou_aware(logits: Tensor, matches: Matches, iou: Tensor, alpha: float) -> Sums:
    """Return the IoU-aware loss, in which a matched query should score a blend of its own score and its IoU.

    Background is as in `focal`.
    """
    own = logits.detach().gather(-1, matches.classes[..., None])
    quality = (own.sigmoid() ** alpha * iou[..., None] ** (1 - alpha)).clamp(min=0.01)
    objects = F.softplus(own) - quality * own, own.sigmoid() - quality
    return _with_objects(matches, _as_background(logits.detach(), 1.0), objects)


def varifocal(
    logits: Tensor, matches: Matches, iou: Tensor, alpha: float, gamma: float, counted: Tensor | None
) -> Sums:
    """Return the varifocal loss, in which a matched query should score its IoU.

    `counted` [Q] leaves unused denoising slots out.
    """
    x, iou = logits.detach(), iou[..., None]
    own = x.gather(-1, matches.classes[..., None])
    objects = iou * (F.softplus(own) - iou * own), iou * (own.sigmoid() - iou)
    return _with_objects(matches, _weighted_background(x, alpha, gamma, counted), objects)


def matchability_aware(
    logits: Tensor, matches: Matches, iou: Tensor, alpha: float, gamma: float, counted: Tensor | None
) -> Sums:
    """Return the matchability-aware loss (MAL).

    It is like `varifocal`, but a matched query should score a power of its IoU, and a poor match counts in full.
    """
    x, wanted = logits.detach(), iou[..., None] ** gamma
    own = x.gather(-1, matches.classes[..., None])
    objects = F.softplus(own) - wanted * own, own.sigmoid() - wanted
    return _with_objects(matches, _weighted_background(x, alpha, gamma, counted), objects)


def _weighted_background(x: Tensor, alpha: float, gamma: float, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    p = x.sigmoid()
    weight = p.pow(gamma).mul_(alpha if counted is None else alpha * counted[:, None].to(x.dtype))  # has no gradient
    return F.softplus(x).mul_(weight), p.mul_(weight)


def _with_objects(matches: Matches, background: tuple[Tensor, Tensor], objects: tuple[Tensor, Tensor]) -> Sums:
    """Write the matched classes' terms [L,B,Q,1] into the background's [L,B,Q,C], and return the sums.

    Each is a pair of loss and slope.
    """
    classes, matched = matches.classes[..., None], matches.matched[..., None]
    loss, slope = (
        dense.scatter_(-1, classes, torch.where(matched, own, dense.gather(-1, classes)))
        for dense, own in zip(background, objects, strict=True)
    )
    return Sums(_total(loss), slope)
