"""Names of the first release that nothing here uses any more."""

from torch import nn

from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.engine import gate

PRECISIONS = {name: Precision(name).dtype for name in ("fp32", "bf16", "fp16")}
suspended_autocast = without_autocast


def needs_plain_pytorch() -> bool:
    return not gate.allows(gate.FastPath.OPERATOR)


def may_skip_calls(*modules: nn.Module) -> bool:
    return gate.allows(gate.FastPath.SHORTCUT, *modules)
