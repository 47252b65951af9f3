"""The outermost forward: input placement, precision, graphs and compilation."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch

from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import as_stock_lays_it_out, first_parameter, map_tensors
from accel_detr.engine import call_state, gate, mixed_precision, requested_outputs
from accel_detr.engine.gate import FastPath
from accel_detr.engine.graphs import memory
from accel_detr.engine.graphs.inference import run_through_graphs
from accel_detr.engine.graphs.training import run_step
from accel_detr.engine.jit_trace import FreeLengths
from accel_detr.engine.overrides import WatchesWeights, by_name
from accel_detr.errors import one_line


class RootForward(WatchesWeights):
    """Moves a call's inputs to the device, applies the precision, and sends it to a graph, a compiler or the model."""

    shows_stock_signature = True
    is_root = True

    config: Any
    device: torch.device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.backend.turn():
            return self._on_the_device(args, kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._runtime.steps = None  # they hold on to the weights' memory
        return super()._apply(*args, **kwargs)

    def _on_the_device(self, args: Any, kwargs: dict[str, Any]) -> Any:
        runtime, weight = self._runtime, first_parameter(self)
        if weight is None:  # a DataParallel replica, whose inputs are already in place
            device = next(self.buffers()).device
        else:
            device = weight.device
            args, kwargs = map_tensors(lambda tensor: runtime.backend.upload(tensor, device), (args, kwargs))
        if runtime.precision is Precision.INT8 and weight is not None and not gate.is_being_recorded():
            runtime.check_int8(weight.dtype, device)
        with runtime.precision.applied(device):
            precision = runtime.precision.in_effect(device)
            has_islands = runtime.backend.autocasts_arithmetic
            with mixed_precision.islands_in(precision, runtime) if has_islands else nullcontext():
                if torch.jit.is_tracing():
                    with FreeLengths():
                        return self._inner_forward(*args, **kwargs)
                if gate.is_being_recorded():
                    return self._inner_forward(*args, **kwargs)
                return self._dispatch(args, kwargs, device, precision)

    def _dispatch(self, args: Any, kwargs: dict[str, Any], device: torch.device, precision: Precision) -> Any:
        runtime, training = self._runtime, torch.is_grad_enabled()
        runtime.backend.mark_step(training)  # what came before differs from call to call, and would compile anew
        obstacle = runtime.obstacle = gate.obstacle(FastPath.PREPARED, self)
        if runtime.precision is Precision.INT8:
            runtime.notice_float_call(obstacle or (None if precision is Precision.INT8 else "autocast is on"))
        if training:
            runtime.cache.drop()
        # `Detector`, which requests outputs, checks for itself.
        samples_weights = obstacle is None and runtime.backend.runs_ahead and not requested_outputs.names()
        samples_weights = samples_weights and not runtime.backend.is_capturing()
        if samples_weights:
            self._check_last_calls_weights()
        outputs = memory.with_room(lambda: self._by_best_route(args, kwargs, device, obstacle), device)
        if samples_weights:  # only now, so that the device has its work sooner
            samples = runtime.cache.samples(self, runtime.backend)
            samples.last_check = samples.start()
        if not training:  # otherwise the rest of the loss joins the backward's graph
            runtime.backend.mark_step()
        return outputs

    def _by_best_route(self, args: Any, kwargs: dict[str, Any], device: torch.device, obstacle: str | None) -> Any:
        runtime = self._runtime
        if runtime.graphs and obstacle is None and len(args) <= len(self._argument_names):
            return run_through_graphs(self, self._requested_outputs, by_name(self, args, kwargs), device)
        if torch.is_grad_enabled() and runtime.records_steps and not args and kwargs.get("labels") is not None:
            return run_step(self, self._requested_outputs, kwargs, device)
        if runtime.graphs:
            runtime.graph_obstacle = obstacle
        return self._requested_outputs(*args, **kwargs)

    def _check_last_calls_weights(self) -> None:
        """Notice an edit through `.data` on a device, one call late. To do so at once, each call would wait for it."""
        cache, backend = self._runtime.cache, self._runtime.backend
        if cache.samples(self, backend).last_check():
            cache.drop()
            warnings.warn(
                "accel_detr: weights were edited through .data or under inference_mode before the previous call, which "
                "may have used their old values. Repeat that call, and call optimize again after such edits.",
                stacklevel=2,
            )

    def _requested_outputs(self, *args: Any, **kwargs: Any) -> Any:
        run = self._compiled_forward if self._runtime.compile else self._inner_forward
        # With gradients, a copy of a hidden state that is made afterwards could not retain its gradient.
        returns_maps = kwargs.get("output_hidden_states") or getattr(self.config, "output_hidden_states", False)
        with call_state.changed(is_observed=bool(returns_maps) or gate.is_observed_inside(self)):
            outputs = requested_outputs.trimmed(run(*args, **kwargs))
        return outputs if requested_outputs.names() else map_tensors(as_stock_lays_it_out, outputs)

    def _inner_forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._runtime.backend.autocasts_arithmetic:
            return super().forward(*args, **kwargs)
        with without_autocast(self.device):
            return super().forward(*args, **kwargs)

    def _compiled_forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        if runtime.compiled_forward is None:
            runtime.compiled_forward = runtime.backend.compile(RootForward._inner_forward)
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
