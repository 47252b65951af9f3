"""Turns one ordinary call into steps. The call itself runs as it always does."""

import ctypes
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from accel_detr.common.tensors import tensors_in
from accel_detr.cpu import recording
from accel_detr.cpu.graphs import lowering
from accel_detr.cpu.graphs.steps import Buffer, KernelStep, Step, TorchStep, View
from accel_detr.cpu.launch import Launch
from accel_detr.engine.graphs.capture_checks import CaptureError

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(TorchDispatchMode):
    """Sees torch's operators as a dispatch mode, and our kernels through `recording`."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._buffers: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()

    def add_buffer(self, tensor: Tensor) -> None:
        """Note a tensor whose storage is new."""
        storage = tensor.untyped_storage()
        self._buffers[storage] = Buffer(storage.nbytes())

    def buffer_of(self, tensor: Tensor) -> Buffer | None:
        """Return the tensor's buffer, or None for a weight or a constant."""
        return self._buffers.get(tensor.untyped_storage()) if _is_plain(tensor) else None

    def view_of(self, tensor: Tensor) -> View | None:
        buffer = self.buffer_of(tensor)
        if buffer is None:
            return None
        if tensor.is_conj() or tensor.is_neg():
            raise CaptureError("the model makes a conjugate or negative view")
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def add_launch(self, launch: Launch) -> None:
        address = ctypes.cast(launch.function, ctypes.c_void_p).value
        assert address is not None
        step = KernelStep(name=launch.name, address=address, problem=bytes(launch.problem))
        for field, tensor, is_written in launch.problem.operands:
            buffer = self._written_buffer(tensor) if is_written else self.buffer_of(tensor)
            if buffer is None:
                step.constants.append(tensor.untyped_storage())
                continue
            step.pointers.append((field, buffer, int(tensor.storage_offset()) * tensor.element_size()))
            (step.writes if is_written else step.reads).append(buffer)
        if launch.workspace_bytes:
            step.workspace = Buffer(launch.workspace_bytes)
        self.steps.append(step)

    def _written_buffer(self, tensor: Tensor) -> Buffer:
        buffer = self.buffer_of(tensor)
        if buffer is None:
            raise CaptureError("the model edits a tensor that outlives the call")
        buffer.index_limit = None
        return buffer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if recording.current.recorder is not self:
            return func(*args, **kwargs)
        _check_recordable(func, args)
        if func is torch.ops.aten.lift_fresh.default:  # `torch.tensor`, whose result may be edited later
            func = torch.ops.aten.clone.default
        with recording.by(None):
            result = func(*args, **kwargs)
            if not (func.is_view or torch.Tag.inplace_view in func.tags):
                self._add_operator(func, args, kwargs, result)
        return result

    def _add_operator(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given, returned = tensors_in((args, kwargs)), tensors_in(result)
        if not all(map(_is_plain, returned)):
            raise CaptureError(f"{func.name()} returns a tensor that is not a plain one on the CPU")
        known = [tensor.untyped_storage() for tensor in given if _is_plain(tensor)]
        is_new = [all(tensor.untyped_storage() is not storage for storage in known) for tensor in returned]
        made = [tensor for tensor, new in zip(returned, is_new, strict=True) if new]
        edited = _edited_arguments(func, args, kwargs)
        for tensor in made:
            self.add_buffer(tensor)
        is_view = bool(returned) and not made and not edited
        if func.overloadpacket.__name__ in _ALLOCATIONS or is_view or not (given or returned):
            return

        launches = lowering.lower(func, args, kwargs, result, self.buffer_of) if all(map(_is_plain, given)) else None
        if launches is None:
            step = TorchStep(
                name=func.overloadpacket.__name__,
                operator=func,
                args=replace_leaves(args, Tensor, self._stand_in),
                kwargs={name: replace_leaves(value, Tensor, self._stand_in) for name, value in kwargs.items()},
                results=[self.view_of(tensor) if new else None for tensor, new in zip(returned, is_new, strict=True)],
                reads=list(filter(None, map(self.buffer_of, given))),
                writes=[self._written_buffer(tensor) for tensor in (*made, *edited)],
            )
            self.steps.append(step)
            return
        for launch in launches:
            self.add_launch(launch)
        if func is torch.ops.aten.topk.default:
            self._written_buffer(result[1]).index_limit = args[0].shape[-1]

    def _stand_in(self, tensor: Tensor) -> Any:
        return self.view_of(tensor) or tensor.detach()


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return an operator's argument, or a list of them, with `replace` applied to each leaf of this kind."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replace_leaves(item, kind, replace) for item in value])
    return value


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)


def _check_recordable(func: Any, args: Any) -> None:
    name = func.overloadpacket.__name__
    if name == "index":  # its tag is for masks alone
        reads_values = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    else:
        reads_values = not _READS_VALUES.isdisjoint(func.tags)
    if reads_values:
        raise CaptureError(f"the model's steps depend on its data, through {name}")
    if name in ("resize_", "resize_as_", "set_"):
        raise CaptureError(f"the model moves a tensor's memory, through {name}")


def _edited_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    edited = []
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            edited += tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
    return edited
