"""A moving average of the weights (EMA), which has less of the last steps' noise than the weights themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from accel_detr.errors import InputError, one_line

_FILE = "unaveraged.safetensors"
_LARGEST_DECAY = 0.9998


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return the running means and variances of the batch norms that are not frozen, by name."""
    return {
        f"{name}.{kind}": getattr(module, kind)
        for name, module in model.named_modules()
        if getattr(module, "track_running_stats", False)
        for kind in ("running_mean", "running_var")
    }


class WeightAverage:
    """An exponential moving average of a model's weights.

    It spans about the last tenth of the steps so far, so one rule suits short runs and long ones.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._averages = [tensor.detach().clone() for tensor in self._changing().values()]

    def _changing(self) -> dict[str, Tensor]:
        """Return the trainable parameters and the running statistics, by name.

        They are looked up each time, since a Trainer may replace tensors when it moves or wraps the model.
        """
        learning = {name: tensor for name, tensor in self._model.named_parameters() if tensor.requires_grad}
        return {**learning, **running_statistics(self._model)}

    def update(self, step: int) -> None:
        average_in: Any = get_ema_multi_avg_fn(min(_LARGEST_DECAY, step / (step + 9)))
        average_in(self._averages, list(self._changing().values()), None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights inside the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for index, tensor in enumerate(self._changing().values()):
            held = tensor.clone()
            tensor.copy_(self._averages[index])
            self._averages[index] = held

    def save_unaveraged(self, checkpoint: Path) -> None:
        """Save the unaveraged weights, which training resumes from. A checkpoint's model is the average."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self._changing().items()}
        save_file(tensors, checkpoint / _FILE)

    @torch.no_grad()
    def load_unaveraged(self, checkpoint: Path) -> None:
        try:
            saved = load_file(checkpoint / _FILE)
            for name, tensor in self._changing().items():
                tensor.copy_(saved[name])
        except (KeyError, OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot resume from {checkpoint / _FILE} ({one_line(error)}). It must be whole, and from this major "
                "version of transformers. To go on without it, start a new run with --model set to this run's last/."
            ) from None
