"""Makes the CPU's autocast follow Gaudi's lists, which lower these whatever their inputs are."""

import torch
from torch.utils._pytree import tree_map_only

LOWERED = ("mul.Tensor", "mul.Scalar", "mean", "mean.dim", "softmax.int", "log_softmax.int", "dropout", "leaky_relu")
FIRST_LOWERED = ("layer_norm", "group_norm", "batch_norm")
WIDENED = ("div.Tensor", "exp", "log", "pow.Tensor_Scalar", "pow.Scalar", "reciprocal", "rsqrt", "softplus", "topk")

#: Called with the operands of each multiplication that loses fp32 precision.
listeners = []
library = torch.library.Library("aten", "IMPL")


def _register(name):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(*args, **kwargs):
        dtype = torch.float32 if name in WIDENED else torch.get_autocast_dtype("cpu")
        tensors = [arg for arg in args if torch.is_tensor(arg)]
        if packet == "mul" and {t.dtype for t in tensors if t.is_floating_point()} == {torch.float32}:
            for listener in listeners:
                listener(tensors)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            if name in FIRST_LOWERED:
                return op(args[0].to(dtype), *args[1:], **kwargs)
            return op(
                *tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args), **kwargs
            )

    library.impl(name, kernel, "AutocastCPU")


for _name in (*LOWERED, *FIRST_LOWERED, *WIDENED):
    _register(_name)
