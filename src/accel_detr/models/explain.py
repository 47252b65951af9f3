"""Looks through a model for what `explain` reports."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from accel_detr.common.precision import Precision
from accel_detr.engine import fusion
from accel_detr.engine.explanation import Explanation
from accel_detr.engine.graphs.cache import GraphCache
from accel_detr.engine.overrides import Override
from accel_detr.models.families import Family
from accel_detr.models.layers.attention import FusedAttention
from accel_detr.models.layers.deformable import DeformableAttention
from accel_detr.models.root import Root


def describe(detector: nn.Module, family: Family) -> Explanation:
    weight = next(detector.parameters())
    identity = (type(detector).__name__, family.title, str(weight.device))
    if not isinstance(detector, Root):
        return Explanation(*identity)
    runtime = detector._runtime
    census = fusion.census(detector, runtime)
    stored = weight.dtype if weight.dtype == torch.float64 else Precision.of(weight.dtype)
    parts: list[Any] = [*(m for m in detector.modules() if isinstance(m, Override)), detector._criterion()]
    modes = [name for name, enabled in (("graphs", runtime.graphs), ("compiled", runtime.compile)) if enabled]
    graphs = [value for value in (*runtime.cache.values(), runtime.steps) if isinstance(value, GraphCache)]
    replays = [replay for cache in graphs for replay in cache.replays_held()]
    return Explanation(
        *identity,
        backend=runtime.backend.name,
        backend_reason=runtime.backend_reason,
        mode=", ".join(modes) or "eager",
        precision=str(stored if runtime.precision is Precision.FP32 else runtime.precision),
        convolutions=census,
        graphs=sum(map(len, graphs)),
        replays=sum(cache.replays for cache in graphs),
        replaced=dict(Counter(part.summary for part in parts if part is not None and part.summary)),
        not_replaced=_not_replaced(detector, census),
        declined=dict(runtime.declined),
        limitations=[*runtime.backend.limitations(), *filter(None, [runtime.kernel_problem])],
        guarantees=dict(family.guarantees),
        obstacle=runtime.obstacle,
        torch_calls=dict(getattr(replays[0], "torch_calls", {})) if replays else {},
        no_graph=runtime.graph_obstacle,
        kernels=runtime.backend.kernels_for(runtime.precision) if weight.dtype == torch.float32 else None,
    )


def _not_replaced(detector: Root, census: fusion.Census) -> dict[str, str]:
    parts = {}
    if census.fused < census.convolutions:
        parts[f"{census.convolutions - census.fused} of {census.convolutions} convolutions"] = (
            "not a plain Conv2d inside a block of layer calls, additions and concatenations, or hooked"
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
    """Return the innermost attention layers that no override covers."""
    if isinstance(module, FusedAttention | DeformableAttention):
        return []
    if "Attention" in type(module).__name__ and sum("Attention" in type(m).__name__ for m in module.modules()) == 1:
        return [module]
    return [layer for child in module.children() for layer in _stock_attention(child)]
