"""What `explain` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from accel_detr.graphs import GraphCache
from accel_detr.models import fusion
from accel_detr.models.attention import FusedAttention
from accel_detr.models.deformable import DeformableAttention
from accel_detr.models.families import Family
from accel_detr.models.override import Override
from accel_detr.models.root import Root
from accel_detr.models.runtime import PRECISIONS


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    model: str
    family: str
    device: str
    #: None for a model that is not optimized.
    backend: str | None = None
    backend_reason: str = ""
    mode: str = "eager"
    precision: str = "fp32"
    convolutions: fusion.Census | None = None
    #: How many graphs are held right now, and how often they have been replayed.
    graphs: int = 0
    replays: int = 0
    #: Kind of module -> how many were replaced.
    replaced: dict[str, int] = field(default_factory=dict)
    #: Part of the model -> why it is still stock.
    not_replaced: dict[str, str] = field(default_factory=dict)
    #: Option -> why it was not applied.
    declined: dict[str, str] = field(default_factory=dict)
    #: Fast paths that the backend lacks on this machine.
    limitations: list[str] = field(default_factory=list)
    #: Property of the inference forward -> whether it holds for this family.
    guarantees: dict[str, bool] = field(default_factory=dict)

    def __repr__(self) -> str:
        title = f"{self.model} ({self.family}) on {self.device}"
        if self.backend is None:
            return f"{title}: not optimized"
        sections = {
            "backend": [f"{self.backend} ({self.backend_reason})"],
            "mode": [self.mode + (f" ({self.graphs} held, {self.replays} replays)" if self.graphs else "")],
            "precision": [self.precision],
            "replaced": [*self._convolution_lines(), *(f"{kind}: {count}" for kind, count in self.replaced.items())],
            "not replaced": [f"{part}: {reason}" for part, reason in self.not_replaced.items()],
            "inference": [f"{name}: {'yes' if holds else 'no'}" for name, holds in self.guarantees.items()],
            "not applied": [f"{option}: {reason}" for option, reason in self.declined.items()],
            "limitations": self.limitations,
        }
        rows = (
            f"  {heading if index == 0 else '':<14}{line}"
            for heading, lines in sections.items()
            for index, line in enumerate(lines)
        )
        return "\n".join([title, *rows])

    def _convolution_lines(self) -> list[str]:
        count = self.convolutions
        if count is None or not count.fused:
            return []
        return [
            f"fused convolutions, in eval mode with gradients off: {count.fused} ({count.folded_norms} norms, "
            f"{count.residuals} residuals, {count.activations} activations, {count.merged_branches} merged branches)"
        ]


def describe(detector: nn.Module, family: Family) -> Explanation:
    weight = next(detector.parameters())
    identity = (type(detector).__name__, family.title, str(weight.device))
    if not isinstance(detector, Root):
        return Explanation(*identity)
    runtime = detector._runtime
    census = fusion.census(detector, runtime)
    stored = next((name for name, dtype in PRECISIONS.items() if dtype == weight.dtype), str(weight.dtype))
    parts: list[Any] = [*(m for m in detector.modules() if isinstance(m, Override)), detector._criterion()]
    modes = [name for name, enabled in (("graphs", runtime.graphs), ("compiled", runtime.compile)) if enabled]
    graphs = [value for value in runtime.cache.values() if isinstance(value, GraphCache)]
    return Explanation(
        *identity,
        backend=runtime.backend.name,
        backend_reason=runtime.backend_reason,
        mode=", ".join(modes) or "eager",
        precision=runtime.precision if weight.dtype == torch.float32 or runtime.precision != "fp32" else stored,
        convolutions=census,
        graphs=sum(map(len, graphs)),
        replays=sum(cache.replays for cache in graphs),
        replaced=dict(Counter(part.summary for part in parts if part is not None and part.summary)),
        not_replaced=_not_replaced(detector, census),
        declined=dict(runtime.declined),
        limitations=[*runtime.backend.limitations(), *filter(None, [runtime.kernel_problem])],
        guarantees=dict(family.guarantees),
    )


def _not_replaced(detector: Root, census: fusion.Census) -> dict[str, str]:
    parts = {}
    if census.fused < census.convolutions:
        parts[f"{census.convolutions - census.fused} of {census.convolutions} convolutions"] = (
            "not a plain Conv2d inside a block of layer calls and additions, or hooked"
        )
    stock_attention = Counter(type(layer).__name__ for layer in _stock_attention(detector))
    parts |= {
        f"{name} ({count})": "dense attention that we have no override for" for name, count in stock_attention.items()
    }
    if detector._has_own_loss():
        parts["loss"] = "the model has a loss_function of its own"
    elif detector._criterion() is None:
        parts["loss"] = "this model keeps transformers' loss"
    return parts


def _stock_attention(module: nn.Module) -> list[nn.Module]:
    """The innermost attention layers that no override covers."""
    if isinstance(module, FusedAttention | DeformableAttention):
        return []
    if "Attention" in type(module).__name__ and sum("Attention" in type(m).__name__ for m in module.modules()) == 1:
        return [module]
    return [layer for child in module.children() for layer in _stock_attention(child)]
