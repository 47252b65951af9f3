"""The parts of a half-precision model that stay in fp32."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from accel_detr.common.autocast import HALF_TYPES, is_autocasting, widen, widened, without_autocast
from accel_detr.common.tensors import first_parameter, map_tensors
from accel_detr.engine.overrides import Override


class Float32Head(Override):
    """A head that runs in the dtype of its own weights, with autocast off.

    bf16 has 8 bits of precision: 2 pixels in an image that is 1,000 wide.
    """

    summary = "heads kept in fp32"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][0]  # noqa: RUF015
        weight = first_parameter(self)
        dtype = weight.dtype if weight is not None and weight.is_floating_point() else widened(x.dtype)
        args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
        with without_autocast(x.device):
            return super().forward(*args, **kwargs)


def float32_loss(loss_function: Callable[..., Any], after_islands: bool = False) -> Callable[..., Any]:
    """Wrap a loss function so that it runs in at least fp32, with autocast off.

    `after_islands` forces the cast, because islands leave tensors in half precision although autocast is off.
    """

    def loss_in_float32(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (after_islands or is_autocasting(logits.device) or logits.dtype in HALF_TYPES):
            return loss_function(logits, *args, **kwargs)
        with without_autocast(logits.device):
            return loss_function(widen(logits), *map_tensors(widen, args), **map_tensors(widen, kwargs))

    return loss_in_float32
