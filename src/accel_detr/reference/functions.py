"""The small functions between a model's layers, which a backend may have kernels for."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from accel_detr.reference.convolution import ACTIVATIONS

Function = Literal["relu", "silu", "gelu", "sigmoid", "logit", "softmax"]
#: How near to 0 and 1 a logit's argument may come, as in transformers' `inverse_sigmoid`.
LOGIT_EPS = 1e-5
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{str(name): function for name, function in ACTIVATIONS.items()},
    "sigmoid": lambda x: x.sigmoid(),
    "logit": lambda x: x.logit(LOGIT_EPS),
    "softmax": lambda x: x.softmax(-1),
}
