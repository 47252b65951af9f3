"""Runs the layers inside a module from their weights, without calling them.

That lets inference join layers that read the same input, keep weights and activations in the type of its products, and
fuse sums into norms. It is for modules whose every part is stock and unwatched.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import is_plain_parameter
from accel_detr.engine import gate, islands
from accel_detr.engine.fusion.folding import activation_of
from accel_detr.engine.gate import FastPath
from accel_detr.engine.kernel_layers import FloatLinear
from accel_detr.engine.runtime import Runtime
from accel_detr.reference.convolution import ACTIVATIONS, Activation
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.norm import SummedNorm, gated_sum

T = TypeVar("T")
_Step = Callable[[Tensor], Tensor]
_STOCK = ("transformers.models.", "transformers.activations", "torch.nn.modules.")


def stack_of(owner: Any, module: nn.Module, x: Tensor) -> "Stack | None":
    """Return the `Stack` for `module` on the device of `x`, or None if its layers must be called.

    `owner` is an optimized module that is or contains `module`. The caller sees to it that nobody has asked
    transformers for the outputs of single layers.
    """
    if not gate.allows(FastPath.PREPARED, owner, module) or (module is not owner and _is_watched(module)):
        return None
    runtime = owner._runtime
    precision = islands.precision_now(runtime, x.device)

    def make() -> Stack | None:
        parts = [part for part in module.modules() if part is not module]
        is_stock = all(type(part).__module__.startswith(_STOCK) for part in (module, *parts))
        if not is_stock or any(part.training or _is_watched(part) for part in parts):
            return None
        weights = list(module.parameters())
        is_uniform = len({weight.dtype for weight in weights}) == 1 and all(map(is_plain_parameter, weights))
        return Stack(runtime, precision, x.device, weights[0].dtype) if is_uniform else None

    return runtime.cache.get(module, ("stack", precision), make)


def _is_watched(module: nn.Module) -> bool:
    return gate.is_intercepted(module, harmless=("transformers.",))


def _is(kind: type, module: Any) -> bool:
    return getattr(module, "_stock_class", type(module)) is kind


class Stack:
    """Runs a module's layers from their weights, in one precision on one device.

    It lives in the weight cache, so what it has prepared is dropped when a weight changes.
    """

    def __init__(self, runtime: Runtime, precision: Precision, device: torch.device, stored: torch.dtype) -> None:
        self.backend, self._precision, self._device = runtime.backend, precision, device
        is_half = precision.dtype != torch.float32 and stored != torch.float64
        #: The type of products.
        self.dtype = precision.dtype if is_half else stored
        #: For heads, which run in the type of their weights, with autocast off.
        self.exact: Stack = self if precision is Precision.FP32 else Stack(runtime, Precision.FP32, device, stored)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, cached by `key`. `make` may read only the module's weights."""
        value = self._derived.get(key)
        if value is None:
            with without_autocast(self._device):
                value = make()
            if not self.backend.is_capturing():
                self.backend.publish(self._device)
                value = self._derived.setdefault(key, value)
        return value

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def normed_type(self, x: Tensor, norm: Any = None) -> torch.dtype:
        """Return the dtype that the stock layers return for the input `x`.

        Autocast's rules differ by device and kind of norm.
        """

        def probe() -> torch.dtype:
            total = x.new_zeros(1, x.shape[-1], dtype=torch.promote_types(x.dtype, self.dtype))
            return (self.call(F.layer_norm, total, x.shape[-1:]) if norm is None else self.call(norm, total)).dtype

        return self.derived((x.dtype, norm), probe)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a module or function that has no fast path here, in this stack's precision."""
        with self._precision.applied(self._device):
            return function(*args)

    def linear(
        self, x: Tensor, layer: Any, activation: Activation | _Step | None = None, is_private: bool = False
    ) -> Tensor:
        """Apply a linear layer, and the activation if there is one.

        `is_private` is passed to `FoldedLinear`. The layer may also be a 1x1 convolution, with channels last in `x`.
        """
        if callable(activation):
            name = activation_of(activation) if isinstance(activation, nn.Module) else None
            return self.linear(x, layer, name, is_private) if name else self.call(activation, self.linear(x, layer))
        key = (layer, activation, is_private)
        return (self._derived.get(key) or self.derived(key, lambda: self._prepare([layer], activation, is_private)))(x)

    def linears(self, x: Tensor, *layers: Any, is_private: bool = False) -> Sequence[Tensor]:
        """Return each layer's result for `x`, from one joined matrix product where that pays."""
        if len(layers) == 1 or not self.derived(layers, lambda: self._may_join(layers)):
            return [self.linear(x, layer, None, is_private) for layer in layers]
        joined = self.derived((layers, is_private), lambda: self._prepare(layers, None, is_private))(x)
        return joined.split([layer.weight.shape[0] for layer in layers], -1)

    def _may_join(self, layers: Sequence[Any]) -> bool:
        """Tell whether the layers may run as one matrix product.

        In fp32, dense kernels read the weights in place, and a joined copy would only cost memory.
        """
        if self.backend.has_dense_kernels() and self._precision is Precision.FP32:
            return False
        return all(_is(nn.Linear, layer) and not isinstance(layer, FloatLinear) for layer in layers)

    def _prepare(self, layers: Sequence[Any], activation: Activation | None, is_private: bool) -> _Step:
        first, backend, dtype = layers[0], self.backend, self.dtype
        if not (_is(nn.Linear, first) or _is(nn.Conv2d, first)):
            activate = ACTIVATIONS[activation] if activation else lambda y: y
            return lambda x: activate(self.call(first, x.to(dtype)))
        weights = [layer.weight.detach().flatten(1) for layer in layers]
        biases = [
            w.new_zeros(len(w)) if layer.bias is None else layer.bias.detach()
            for layer, w in zip(layers, weights, strict=True)
        ]
        weight, bias = ((parts[0] if len(parts) == 1 else torch.cat(parts)).to(dtype) for parts in (weights, biases))
        stays_float = self._precision is Precision.INT8 and isinstance(first, FloatLinear)
        folded = FoldedLinear(weight, bias, activation, self._precision, is_private, stays_float)
        prepared = backend.prepare_linear(folded)
        if prepared is None:
            return lambda x: backend.linear(x.to(dtype), weight, bias, activation)
        return prepared if folded.precision is Precision.INT8 else lambda x: prepared(x.to(dtype))

    def norm(
        self,
        norm: Any,
        x: Tensor,
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
        gates: Tensor | None = None,
        limit: float = math.inf,
    ) -> Tensor:
        """Return `norm(x + residual)` as `dtype`, by default `self.dtype`. See `SummedNorm` for `gates` and `limit`."""
        dtype = dtype or self.dtype
        if not _is(nn.LayerNorm, norm) or norm.bias is None:
            return self.call(norm, gated_sum(x, residual, gates, limit)).to(dtype)
        step = SummedNorm(x, residual, norm.weight, norm.bias, norm.eps, gates, limit)
        y = self.backend.fused_norm(step, dtype)
        if y is not None:
            return y
        if not self.backend.has_dense_kernels():
            return step().to(dtype)
        if gates is not None or limit != math.inf:
            x, residual = gated_sum(x, residual, gates, limit), None
        return self.backend.add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps).to(dtype)
