"""A transformer's blocks, computed by a `LayerRunner`. They find their parts in any family and version."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import without_autocast
from accel_detr.engine.layer_runner import LayerRunner

#: Queries, with their positions added -> what a decoder layer gets from the image.
CrossAttention = Callable[[Any, Tensor], Tensor]
_RECORDS = ("output_attentions", "output_hidden_states")
_ACTIVATIONS = ("activation_fn", "act_fn", "act", "activation")


def records_layers(config: Any, options: Mapping[str, Any]) -> bool:
    """Tell whether the caller wants each layer's attentions or hidden states, so that the layers must be called."""
    flags = [getattr(config, name, None) if options.get(name) is None else options[name] for name in _RECORDS]
    return any([flag is not None and flag is not False for flag in flags])  # noqa: C419


def _part(module: Any, *names: str) -> Any:
    """Return the module's child with the first of these names, or None."""
    for name in names:
        if module._modules.get(name) is not None:
            return module._modules[name]
    return None


def is_layer_list(module: Any) -> bool:
    """Tell whether the module is one of transformers' lists of linear layers with an activation between them."""
    kind = type(module)
    is_named_so = kind.__module__.startswith("transformers.") and kind.__name__.endswith(("MLP", "MLPPredictionHead"))
    return is_named_so and "layers" in module._modules


def mix(runner: LayerRunner, attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Run attention without its output projection, given the projected query [B,Q,C], key and value [B,K,C]."""
    if key.dtype != runner.dtype or query.dtype != runner.dtype or value.dtype != runner.dtype:  # int8 may narrow some
        query, value = query.to(key.dtype), value.to(key.dtype)
        mask = None if mask is None else mask.to(key.dtype)
    query, key, value = (t.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for t in (query, key, value))
    return runner.backend.attention(query, key, value, mask, attention.scaling, 0.0).transpose(1, 2).flatten(2)


def attend(
    runner: LayerRunner, attention: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Run `mix`, and the output projection."""
    return runner.linear(mix(runner, attention, query, key, value, mask), _part(attention, "o_proj", "out_proj"))


def self_attention(
    runner: LayerRunner, attention: Any, x: Tensor, positions: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Run self-attention on `x`. Positions are added to queries and keys, but not to values."""
    x = runner.narrow(x)
    if positions is None:
        query, key, value = runner.linears(x, attention.q_proj, attention.k_proj, attention.v_proj, is_private=True)
    else:
        query, key = runner.linears(x + runner.narrow(positions), attention.q_proj, attention.k_proj, is_private=True)
        value = runner.linear(x, attention.v_proj, is_private=True)
    return attend(runner, attention, query, key, value, mask)


def mlp(runner: LayerRunner, module: Any, x: Tensor) -> Tensor:
    """Run a feed-forward block without its residual, a prediction head or a lone linear layer."""
    x, last = before_last_layer(runner, module, x)
    return runner.linear(x, last)


def before_last_layer(runner: LayerRunner, module: Any, x: Tensor) -> tuple[Tensor, Any]:
    """Run all but the last layer of what `mlp` takes. Return the result, and that layer or the whole module."""
    if not type(module).__module__.startswith("transformers."):  # such as a Sequential of the user's
        return x, module
    activation: Any = next((getattr(module, name) for name in _ACTIVATIONS if hasattr(module, name)), None)
    if "fc1" in module._modules and activation is not None:
        *hidden, last = module.fc1, module.fc2
    elif module._modules.keys() - set(_ACTIVATIONS) == {"up_proj", "down_proj"} and activation is not None:
        *hidden, last = module.up_proj, module.down_proj
    elif is_layer_list(module):
        *hidden, last = module.layers
        activation = activation or "relu"
    else:
        return x, module
    for layer in hidden:
        x = runner.linear(x, layer, activation, is_private=True)
    return x, last


def head(runner: LayerRunner, module: Any, x: Tensor) -> Tensor:
    """Run a prediction head as `Float32Head` does: in the dtype of its weights, with autocast off."""
    with without_autocast(x.device):
        return mlp(runner.exact, module, runner.exact.narrow(x))


def feed_forward(runner: LayerRunner, layer: Any, x: Tensor) -> Tensor:
    """Run a layer's feed-forward block, which transformers 4.55 keeps in the layer itself."""
    return mlp(runner, _part(layer, "mlp") or layer, x)


def end_of_layer(
    runner: LayerRunner, layer: Any, x: Tensor, dtype: torch.dtype | None, limit: float = math.inf
) -> Tensor:
    """Run a layer's feed-forward block, with its residual and the norm after it."""
    hidden = feed_forward(runner, layer, x)
    return runner.norm(_part(layer, "final_layer_norm", "layer_norm"), hidden, x, dtype, limit=limit)


def encoder_layer(
    runner: LayerRunner, layer: Any, x: Tensor, attended: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Run the part of an encoder layer that follows its attention, whose output is `attended`."""
    return end_of_layer(runner, layer, runner.norm(layer.self_attn_layer_norm, attended, x), dtype)


def decoder_layer(
    runner: LayerRunner,
    layer: Any,
    x: Tensor,
    positions: Tensor,
    cross_attention: CrossAttention,
    dtype: torch.dtype | None = None,
    limit: float = math.inf,
) -> Tensor:
    positions = runner.narrow(positions)
    x = runner.norm(layer.self_attn_layer_norm, self_attention(runner, layer.self_attn, x, positions), x)
    attended = cross_attention(_part(layer, "encoder_attn", "cross_attn"), x + positions)
    gateway = _part(layer, "gateway")
    if gateway is not None:
        x = runner.norm(gateway.norm, attended, x, gates=runner.linear(torch.cat([x, attended], -1), gateway.gate))
    else:
        x = runner.norm(_part(layer, "encoder_attn_layer_norm", "cross_attn_layer_norm"), attended, x)
    return end_of_layer(runner, layer, x, dtype, limit)


def sampling(
    runner: LayerRunner, memory: Tensor, visible: Tensor | None, references: Tensor, shapes: Any
) -> CrossAttention:
    """Return a function that runs a layer's deformable attention to `memory`."""
    return lambda attention, queries: attention._attend(
        queries, memory, visible, references, shapes, shapes, runner, keeps_weights=False
    )[0]
