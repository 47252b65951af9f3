"""Runs the layers inside a module from their weights, without calling them.

That lets inference join layers that read the same input, keep weights and activations in the type of its products, and
fuse sums into norms. It is for modules whose every part is stock and unwatched.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import is_plain_parameter
from accel_detr.engine import gate, mixed_precision
from accel_detr.engine.fusion.folding import activation_of
from accel_detr.engine.gate import FastPath
from accel_detr.engine.kernel_layers import FloatLinear, prepared_linear
from accel_detr.engine.overrides import stock_class
from accel_detr.engine.runtime import Runtime
from accel_detr.reference.convolution import ACTIVATIONS, Activation
from accel_detr.reference.norm import SummedNorm, gated_sum

T = TypeVar("T")
_Step = Callable[[Tensor], Tensor]
_STOCK = ("transformers.models.", "transformers.activations", "torch.nn.modules.")


def runner_for(owner: Any, module: nn.Module, x: Tensor) -> "LayerRunner | None":
    """Return the `LayerRunner` for `module` on the device of `x`, or None if its layers must be called.

    `owner` is an optimized module that is or contains `module`. The caller sees to it that nobody has asked
    transformers for the outputs of single layers.
    """
    if not gate.allows(FastPath.PREPARED, owner, module) or (module is not owner and _is_watched(module)):
        return None
    runtime = owner._runtime
    precision = mixed_precision.precision_now(runtime, x.device)

    def make() -> LayerRunner | None:
        parts = [part for part in module.modules() if part is not module]
        is_stock = all(type(part).__module__.startswith(_STOCK) for part in (module, *parts))
        if not is_stock or any(part.training or _is_watched(part) for part in parts):
            return None
        weights = list(module.parameters())
        is_uniform = len({weight.dtype for weight in weights}) == 1 and all(map(is_plain_parameter, weights))
        return LayerRunner(runtime, precision, x.device, weights[0].dtype) if is_uniform else None

    return runtime.cache.get(module, ("runner", precision), make)


def _is_watched(module: nn.Module) -> bool:
    return gate.is_intercepted(module, harmless=("transformers.",))


class LayerRunner:
    """Runs a module's layers from their weights, in one precision on one device.

    It lives in the weight cache, so what it has prepared is dropped when a weight changes.
    """

    def __init__(self, runtime: Runtime, precision: Precision, device: torch.device, stored: torch.dtype) -> None:
        self.backend, self._precision, self._device = runtime.backend, precision, device
        self._keeps_weights = runtime.keeps_weights
        is_half = precision.dtype != torch.float32 and stored != torch.float64
        #: The type of products.
        self.dtype = precision.dtype if is_half else stored
        self._in_float32 = None if precision is Precision.FP32 else LayerRunner(runtime, Precision.FP32, device, stored)
        self._derived: dict[Hashable, Any] = {}

    @property
    def exact(self) -> "LayerRunner":
        """Return the runner for heads, which run in the type of their weights, with autocast off."""
        return self._in_float32 or self  # as an attribute, `self` would keep the packed weights until a collection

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
        """Call a module or function that has no fast path here, in this runner's precision."""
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
            if name is None:
                return self.call(activation, self.linear(x, layer))
            return self.linear(x, layer, name, is_private)
        return self._product(layer, activation, is_private)(x)

    def _product(self, layer: Any, activation: Activation | None, is_private: bool) -> _Step:
        return self.derived((layer, activation, is_private), lambda: self._prepare([layer], activation, is_private))

    def add_linear(self, residual: Tensor, x: Tensor, layer: Any, gain: Tensor, reads_outliers: bool = False) -> Tensor:
        """Return `residual + gain * layer(x)`, in the residual's type or a wider one."""
        # A layer scale can be as small as 1e-5, and would take weights in fp16 below its range.
        if stock_class(layer) is not nn.Linear or self.dtype == torch.float16 or not self.backend.has_dense_kernels():
            return self.backend.add_scaled_linear(residual, self._product(layer, None, False), x, gain)
        product = self.derived((layer, "scaled"), lambda: self._prepare([layer], None, False, gain, reads_outliers))
        return self.backend.add_linear(residual, product, x)

    def linears(self, x: Tensor, *layers: Any, is_private: bool = False) -> Sequence[Tensor]:
        """Return each layer's result for `x`, from one joined matrix product where that pays."""
        if len(layers) == 1 or not self.derived(layers, lambda: self._may_join(layers)):
            return [self.linear(x, layer, None, is_private) for layer in layers]
        joined = self.derived((layers, is_private), lambda: self._prepare(layers, None, is_private))(x)
        return joined.split([layer.weight.shape[0] for layer in layers], -1)

    def parts_of(self, layer: Any, count: int) -> list[_Step]:
        """Return a float product, without the bias, for each of `count` equal parts of a linear layer's outputs."""
        precision = Precision.of(self.dtype)

        def prepare() -> list[_Step]:
            parts = [SimpleNamespace(weight=weight, bias=None) for weight in layer.weight.chunk(count)]
            return [prepared_linear(self.backend, [part], precision, self.dtype) for part in parts]

        return self.derived((layer, count), prepare)

    def _may_join(self, layers: Sequence[Any]) -> bool:
        """Tell whether the layers may run as one matrix product, from a joined copy of their weights."""
        return all(stock_class(layer) is nn.Linear and not isinstance(layer, FloatLinear) for layer in layers)

    def _prepare(
        self,
        layers: Sequence[Any],
        activation: Activation | None,
        is_private: bool,
        gain: Tensor | None = None,
        reads_outliers: bool = False,
    ) -> _Step:
        if stock_class(layers[0]) in (nn.Linear, nn.Conv2d):
            options = activation, is_private, gain, reads_outliers
            prepare = partial(prepared_linear, self.backend, layers, self._precision, self.dtype, *options)
            if self._precision is Precision.FP32 and not self._keeps_weights:
                return lambda x: prepare()(x)  # the same kernels as with a kept copy, and so the same bits
            return prepare()
        activate = ACTIVATIONS[activation] if activation else lambda y: y
        return lambda x: activate(self.call(layers[0], x.to(self.dtype)))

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
        if stock_class(norm) is not nn.LayerNorm or norm.bias is None:
            return self.call(norm, gated_sum(x, residual, gates, limit)).to(dtype)
        step = SummedNorm(x, residual, norm.weight, norm.bias, norm.eps, gates, limit)
        y = self.backend.fused_norm(step, dtype)
        return step().to(dtype) if y is None else y
