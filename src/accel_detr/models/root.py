"""The outermost forward: labels, input placement, precision, graphs and compilation."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from transformers.loss.loss_utils import LOSS_MAPPING

from accel_detr.errors import InputError, one_line
from accel_detr.losses.criterion import Criterion
from accel_detr.losses.targets import prepare_targets, unpad_targets
from accel_detr.models.islands import suspended_autocast
from accel_detr.models.override import WatchesWeights, by_name
from accel_detr.models.precision import float32_loss
from accel_detr.models.replay import run_through_graphs
from accel_detr.models.runtime import PRECISIONS
from accel_detr.models.unpatched import unpatched
from accel_detr.tensors import first_parameter, map_tensors

_STOCK_LOSSES = [loss for loss in LOSS_MAPPING.values() if getattr(loss, "__module__", "").startswith("transformers.")]


class Root(WatchesWeights):
    shows_stock_signature = True

    _overrides_forward: ClassVar[bool]
    _overrides_loss: ClassVar[bool]

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        users_classes = [kind for kind in stock.__mro__ if not kind.__module__.startswith(("transformers.", "torch."))]
        return {
            "_overrides_forward": any("forward" in vars(kind) for kind in users_classes),
            "_overrides_loss": any("loss_function" in vars(kind) for kind in users_classes),
        }

    @property
    def loss_function(self) -> Callable[..., Any]:
        criterion = self._criterion()
        if criterion is None:
            return float32_loss(unpatched(super().loss_function))  # type: ignore[misc]
        across_ranks = self.training and torch.is_grad_enabled()
        return float32_loss(criterion(self._runtime.backend.linear_assignment, across_ranks))

    @loss_function.setter
    def loss_function(self, function: Callable[..., Any]) -> None:
        self._loss_function = function

    def _has_own_loss(self) -> bool:
        """Whether the user has set a loss, overridden it in a subclass, or registered one under `loss_type`."""
        registered = LOSS_MAPPING.get(getattr(self, "loss_type", None))
        return (
            "_loss_function" in self.__dict__
            or self._overrides_loss
            or (registered is not None and registered not in _STOCK_LOSSES)
        )

    def _criterion(self) -> type[Criterion] | None:
        return None if self._has_own_loss() else self._runtime.criterion

    def _with_prepared_labels(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments with labels in the form that the loss takes; None if they need no change.

        This comes before they move to the device, where checking them would stall it.
        """
        if self._overrides_forward:  # it may read the labels itself. The criterion then pads them
            return None
        named = by_name(self, args, kwargs)
        labels = named.get("labels")
        if labels is not None and self._criterion() is not None:
            queries = self.config.num_queries * max(1, getattr(self.config, "num_patterns", 1))
            return {**named, "labels": prepare_targets(labels, self.config.num_labels, queries)}
        if isinstance(labels, Mapping) and "counts" in labels:
            if "Segmentation" in type(self).__name__:
                raise InputError("Padded labels hold no masks. Pass a list with one dict for each image.")
            return {**named, "labels": unpad_targets(labels)}  # type: ignore[arg-type]
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Root):  # Accelerate keeps the bound method, also past `restore`
            return type(self).forward(self, *args, **kwargs)
        runtime = self._runtime
        named = self._with_prepared_labels(args, kwargs)
        if named is not None:
            args, kwargs = (), named
        weight = first_parameter(self)
        if weight is None:  # a DataParallel replica, whose inputs are already in place
            device = next(self.buffers()).device
        else:
            device = weight.device
            args, kwargs = map_tensors(lambda tensor: runtime.backend.upload(tensor, device), (args, kwargs))

        half = runtime.precision != "fp32"
        with torch.autocast(device.type, PRECISIONS[runtime.precision]) if half else nullcontext():
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                return self._inner_forward(*args, **kwargs)
            training = torch.is_grad_enabled()
            runtime.backend.mark_step(training)  # what came before differs from call to call, and would compile anew
            run = self._compiled_forward if runtime.compile else self._inner_forward
            if training:
                runtime.cache.drop()
            can_replay = runtime.graphs and not (training or self.training) and weight is not None
            if can_replay and len(args) <= len(self._argument_names):
                outputs = run_through_graphs(self, run, by_name(self, args, kwargs), device)
            else:
                outputs = run(*args, **kwargs)
            if not training:  # otherwise the rest of the loss joins the backward's graph
                runtime.backend.mark_step()
            return outputs

    def _inner_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._runtime.backend.autocasts_arithmetic:
            return super().forward(*args, **kwargs)
        with suspended_autocast(self.device):
            return super().forward(*args, **kwargs)

    def _compiled_forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        if runtime.compiled_forward is None:
            runtime.compiled_forward = runtime.backend.compile(Root._inner_forward)
        try:
            return runtime.compiled_forward(self, *args, **kwargs)
        except Exception as error:
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise
            reason = f"torch.compile failed ({one_line(error)})"
        # Bad inputs fail in the compiler too. They raise their own error here, and leave compilation on.
        outputs = self._inner_forward(*args, **kwargs)
        runtime.compile = False
        runtime.decline("compile", reason)
        return outputs
