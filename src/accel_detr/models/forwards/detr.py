"""DETR in inference. Any other call takes the stock forward, which reads nothing on the host either."""

from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import widened
from accel_detr.engine import requested_outputs
from accel_detr.engine.layer_runner import LayerRunner, runner_for
from accel_detr.engine.overrides import by_name
from accel_detr.models.forwards.common import OwnForward
from accel_detr.models.layers import blocks
from accel_detr.models.layers.attention import key_padding_mask
from accel_detr.models.layers.backbone import last_feature_map, with_nan_of
from accel_detr.models.layers.positions import is_plain_sine
from accel_detr.models.layers.sines import grid_of

_USUAL = {"pixel_values", "pixel_mask", "return_dict", "output_attentions", "output_hidden_states"}


def _is_pointwise(conv: Any) -> bool:
    geometry = type(conv) is nn.Conv2d and (conv.kernel_size, conv.stride, conv.padding, conv.groups)
    return geometry == ((1, 1), (1, 1), (0, 0), 1)


class DetrForward(OwnForward):
    summary = None

    backbone: nn.Module
    position_embedding: nn.Module
    input_projection: nn.Module
    encoder: Any
    decoder: Any
    query_position_embeddings: nn.Embedding

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = {name: value for name, value in by_name(self, args, kwargs).items() if value is not None}
        as_dict = named.get("return_dict", self.config.return_dict)
        is_usual = "pixel_values" in named and all([name in _USUAL for name in named])  # noqa: C419
        # In a tuple, the place of the intermediate states differs between versions.
        outputs = self._infer(named) if is_usual and (as_dict or not self.config.auxiliary_loss) else None
        if outputs is None:
            return super(OwnForward, self).forward(*args, **kwargs)
        return outputs if as_dict else outputs.to_tuple()

    def _infer(self, named: dict[str, Any]) -> Any:
        pixel_values, pixel_mask = named["pixel_values"], named.get("pixel_mask")
        embedding = getattr(self.backbone, "position_embedding", None) or self.position_embedding
        encoder = self._runner_for(self.encoder, pixel_values, named)
        decoder = self._runner_for(self.decoder, pixel_values, named)
        if not (encoder and decoder and is_plain_sine(embedding) and _is_pointwise(self.input_projection)):
            return None
        projection = runner_for(self, self.input_projection, pixel_values)
        features = last_feature_map(self.backbone, pixel_values) if projection else None
        if projection is None or features is None:
            return None
        x = with_nan_of(self._runtime, pixel_values, projection.linear(features.flatten(2).mT, self.input_projection))
        grid = grid_of(embedding, pixel_mask, [(features.shape[2], features.shape[3])], 0, x.device, widened(x.dtype))
        positions = encoder.narrow(grid.positions)
        # Without a mask, a GPU may take FlashAttention.
        mask = None if pixel_mask is None else key_padding_mask(grid.visible, encoder.dtype)

        returned = encoder.normed_type(x)
        for layer in self.encoder.layers:
            x = blocks.encoder_layer(
                encoder, layer, x, blocks.self_attention(encoder, layer.self_attn, x, positions, mask)
            )
        last, intermediate = self._decode(decoder, x, positions, mask)
        return self._output_class(
            last_hidden_state=last,
            encoder_last_hidden_state=x.to(returned)
            if requested_outputs.includes("encoder_last_hidden_state")
            else None,
            intermediate_hidden_states=intermediate,
        )

    def _decode(
        self, runner: LayerRunner, memory: Tensor, positions: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Any]:
        layers, final_norm = self.decoder.layers, self.decoder.layernorm
        all_keys = runner.linears(memory + positions, *(layer.encoder_attn.k_proj for layer in layers), is_private=True)
        all_values = runner.linears(memory, *(layer.encoder_attn.v_proj for layer in layers), is_private=True)
        learned = self.query_position_embeddings.weight
        query_positions, returned = runner.narrow(learned), runner.normed_type(learned)
        x, intermediate = memory.new_zeros(memory.shape[0], *learned.shape), []
        for layer, keys, values in zip(layers, all_keys, all_values, strict=True):

            def cross_attention(
                attention: Any, queries: Tensor, keys: Tensor = keys, values: Tensor = values
            ) -> Tensor:
                return blocks.attend(runner, attention, runner.linear(queries, attention.q_proj), keys, values, mask)

            x = blocks.decoder_layer(runner, layer, x, query_positions, cross_attention)
            if self.config.auxiliary_loss:
                x = runner.norm(final_norm, x, dtype=returned)
                intermediate.append(x)
        return runner.norm(final_norm, x, dtype=returned), torch.stack(intermediate) if intermediate else None
