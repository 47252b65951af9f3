"""Encoder layers that fuse their steps in inference, and train without a host read.

In training, stock asks after each layer whether its output is finite.
"""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.engine.kernel_layers import activated, normalised_sum
from accel_detr.engine.overrides import Override, by_name
from accel_detr.engine.stack import stack_of
from accel_detr.models.layers import blocks

_POSITION_NAMES = ("spatial_position_embeddings", "position_embeddings", "object_queries")


def _dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Apply dropout. On a CPU the mask is kept in bytes, where `F.dropout` keeps it in floats."""
    if not training:
        return x
    return torch.native_dropout(x, rate, True)[0] if x.is_cpu and 0 < rate < 1 else F.dropout(x, rate)


class EncoderLayer(Override):
    """An encoder layer that fuses its steps in inference, and trains without a host read.

    In training it always clamps, where stock clamps if it finds an infinity. Finite values are the same either way.
    """

    summary = "encoder layers that train without host reads"
    shows_stock_signature = True

    _returns_tuple: ClassVar[bool]
    _is_deformable: ClassVar[bool]

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        names = inspect.signature(stock.forward).parameters
        return {"_returns_tuple": "output_attentions" in names, "_is_deformable": "reference_points" in names}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training or self._is_deformable):
            y = self._infer(by_name(self, args, kwargs))
            if y is not None:
                return (y,) if self._returns_tuple else y
        if not (self.training or (gate.allows(FastPath.SHORTCUT) and self._runtime.backend.has_dense_kernels())):
            return super().forward(*args, **kwargs)
        arguments = by_name(self, args, kwargs)
        x = arguments.pop("hidden_states")
        norm_first = self._normalises_first()

        attended, weights = self._self_attention(self.self_attn_layer_norm(x) if norm_first else x, arguments)
        attended = _dropout(attended, self.dropout, self.training)
        x = self._pre_norm_block(x + attended) if norm_first else self._post_norm_blocks(x, attended)
        if self.training:
            limit = torch.finfo(x.dtype).max - 1000
            if gate.is_observed(self.final_layer_norm):  # a hook may hold `x`
                x = x.clamp(-limit, limit)
            else:
                with torch.no_grad():  # so that autograd keeps no copy for it
                    x.clamp_(-limit, limit)
        return self._result(x, weights, arguments)

    def _result(self, x: Tensor, weights: Tensor | None, arguments: dict[str, Any]) -> Any:
        if not self._returns_tuple:
            return x
        return (x, weights) if arguments.get("output_attentions") else (x,)

    def _infer(self: Any, arguments: dict[str, Any]) -> Tensor | None:
        x, mask = arguments["hidden_states"], arguments.get("attention_mask")
        config = getattr(self.self_attn, "_model_config", None)
        if self._normalises_first() or arguments.get("output_attentions", config and config.output_attentions):
            return None
        stack = stack_of(self, self, x)
        if stack is None or not (mask is None or (mask.ndim == 4 and mask.dtype == stack.dtype)):
            return None
        positions = next((arguments[name] for name in _POSITION_NAMES if name in arguments), None)
        attended = blocks.self_attention(stack, self.self_attn, x, positions, mask)
        return blocks.encoder_layer(stack, self, x, attended, stack.normed_type(x))

    def _normalises_first(self) -> bool:
        return getattr(self, "normalize_before", False)

    def _self_attention(self: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        options = {name: value for name, value in arguments.items() if name not in _POSITION_NAMES}
        for name in _POSITION_NAMES:
            if name in arguments:
                options[name.removeprefix("spatial_")] = arguments[name]
        if self._is_deformable:
            options["encoder_hidden_states"] = x
        return self.self_attn(hidden_states=x, **options)

    def _feed_forward(self: Any, x: Tensor) -> Tensor:
        mlp = getattr(self, "mlp", self)
        if mlp is not self and (
            gate.is_intercepted(mlp)
            or gate.is_observed(mlp)
            or not type(mlp).__module__.startswith("transformers.")
            or not hasattr(mlp, "fc1")
        ):
            return mlp(x)
        hidden = _dropout(activated(mlp.fc1, mlp.activation_fn, x), mlp.activation_dropout, mlp.training)
        return _dropout(mlp.fc2(hidden), mlp.dropout, mlp.training)

    def _post_norm_blocks(self: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = normalised_sum(self._runtime.backend, self.self_attn_layer_norm, attended, x)
        return normalised_sum(self._runtime.backend, self.final_layer_norm, self._feed_forward(x), x)

    def _pre_norm_block(self: Any, x: Tensor) -> Tensor:
        x = self.final_layer_norm(x)  # RT-DETR's residual starts after the norm
        return x + self._feed_forward(x)


class TableEncoderLayer(EncoderLayer):
    def _normalises_first(self) -> bool:
        return True

    def _pre_norm_block(self: Any, x: Tensor) -> Tensor:
        return x + self._feed_forward(self.final_layer_norm(x))


class GroundingDinoLayer(EncoderLayer):
    def _result(self, x: Tensor, weights: Tensor | None, arguments: dict[str, Any]) -> Any:
        return x, weights
