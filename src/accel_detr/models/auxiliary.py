"""Losses on every decoder layer, without a change to what the model computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from accel_detr.models.rewrite import find_detector


@contextmanager
def auxiliary_losses(model: nn.Module) -> Iterator[None]:
    """Make a forward with labels add the losses of the earlier decoder layers, inside this block.

    Use it in place of setting `config.auxiliary_loss`. In DETR, Conditional DETR and Table Transformer that flag also
    normalises what each layer hands to the next, which ruins a checkpoint that was trained without it. Here only the
    copies that go to the heads are normalised, as in the original DETR. A model that has the flag on is left as it is.
    """
    detector: Any
    detector, family = find_detector(model)
    with ExitStack() as stack:
        if not getattr(detector.config, "auxiliary_loss", True):
            detector.config.auxiliary_loss = True
            stack.callback(setattr, detector.config, "auxiliary_loss", False)
            if family.auxiliary_flag_changes_forward:
                decoder = next(part for part in detector.modules() if type(part).__name__ == f"{family.prefix}Decoder")
                stack.enter_context(decoder.layernorm.register_forward_hook(_pass_input_on))
                stack.enter_context(decoder.register_forward_hook(_normalise_outputs))
        yield


def _pass_input_on(norm: nn.Module, inputs: Any, output: Any) -> Any:
    return inputs[0]


def _normalise_outputs(decoder: Any, inputs: Any, outputs: Any) -> Any:
    normalise = decoder.layernorm.forward  # past its hook
    if isinstance(outputs, tuple):  # return_dict=False. Of its tensors, the first and the second are these two
        places = [index for index, output in enumerate(outputs) if not isinstance(output, tuple)][:2]
        return tuple(normalise(output) if index in places else output for index, output in enumerate(outputs))
    for name in ("last_hidden_state", "intermediate_hidden_states"):
        outputs[name] = normalise(outputs[name])
    return outputs
