"""Encoder layers that fuse their steps in inference, and train without a host read.

In training, stock asks after each layer whether its output is finite.
"""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.engine import gate
from accel_detr.engine.layer_runner import LayerRunner, runner_for
from accel_detr.engine.overrides import Override, by_name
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

    self_attn: nn.Module
    self_attn_layer_norm: nn.Module
    final_layer_norm: nn.Module
    dropout: float

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        names = inspect.signature(stock.forward).parameters
        return {"_returns_tuple": "output_attentions" in names, "_is_deformable": "reference_points" in names}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(self, args, kwargs)
        x = arguments.pop("hidden_states")
        if self.training:
            return self._train(x, arguments)
        runner = runner_for(self, self, x)
        if runner is None:
            return super().forward(*args, **kwargs)
        return self._infer(runner, x, arguments)

    def _infer(self, runner: LayerRunner, x: Tensor, arguments: dict[str, Any]) -> Any:
        dtype = runner.normed_type(x)
        if self._normalises_first():
            attended, weights = self._attend(runner, runner.norm(self.self_attn_layer_norm, x), arguments)
            x = x + attended
            normed = runner.norm(self.final_layer_norm, x, dtype=dtype)
            x = self._last_residual(x, normed) + blocks.feed_forward(runner, self, normed)
        else:
            attended, weights = self._attend(runner, x, arguments)
            x = blocks.encoder_layer(runner, self, x, attended, dtype)
        return self._result(x, weights, arguments)

    def _attend(self, runner: LayerRunner, x: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Run the attention from its weights, or call it if it is deformable or must return its own."""
        mask = arguments.get("attention_mask")
        config = getattr(self.self_attn, "_model_config", None)
        wants_weights = arguments.get("output_attentions", config and config.output_attentions)
        has_ready_mask = mask is None or (mask.ndim == 4 and mask.dtype == runner.dtype)
        if self._is_deformable or wants_weights or not has_ready_mask:
            return self._call_attention(x, arguments)
        positions = next((arguments[name] for name in _POSITION_NAMES if name in arguments), None)
        return blocks.self_attention(runner, self.self_attn, x, positions, mask), None

    def _train(self, x: Tensor, arguments: dict[str, Any]) -> Any:
        if self._normalises_first():
            attended, weights = self._call_attention(self.self_attn_layer_norm(x), arguments)
            x = x + _dropout(attended, self.dropout, self.training)
            normed = self.final_layer_norm(x)
            x = self._last_residual(x, normed) + self._feed_forward(normed)
        else:
            attended, weights = self._call_attention(x, arguments)
            x = self.self_attn_layer_norm(_dropout(attended, self.dropout, self.training) + x)
            x = self.final_layer_norm(self._feed_forward(x) + x)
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

    def _normalises_first(self) -> bool:
        return getattr(self, "normalize_before", False)

    def _call_attention(self, x: Tensor, arguments: dict[str, Any]) -> Any:
        options = {name: value for name, value in arguments.items() if name not in _POSITION_NAMES}
        for name in _POSITION_NAMES:
            if name in arguments:
                options[name.removeprefix("spatial_")] = arguments[name]
        if self._is_deformable:
            options["encoder_hidden_states"] = x
        return self.self_attn(hidden_states=x, **options)

    def _feed_forward(self, x: Tensor) -> Tensor:
        mlp: Any = getattr(self, "mlp", self)
        if mlp is not self and (
            gate.is_intercepted(mlp)
            or gate.is_observed(mlp)
            or not type(mlp).__module__.startswith("transformers.")
            or not hasattr(mlp, "fc1")
        ):
            return mlp(x)
        hidden = _dropout(mlp.activation_fn(mlp.fc1(x)), mlp.activation_dropout, mlp.training)
        return _dropout(mlp.fc2(hidden), mlp.dropout, mlp.training)

    def _last_residual(self, x: Tensor, normed: Tensor) -> Tensor:
        """Return what a pre-norm layer adds to its feed-forward block. RT-DETR's residual starts after the norm."""
        return normed


class TableEncoderLayer(EncoderLayer):
    def _normalises_first(self) -> bool:
        return True

    def _last_residual(self, x: Tensor, normed: Tensor) -> Tensor:
        return x


class GroundingDinoLayer(EncoderLayer):
    def _result(self, x: Tensor, weights: Tensor | None, arguments: dict[str, Any]) -> Any:
        return x, weights
