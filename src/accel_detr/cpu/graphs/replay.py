"""A recorded forward, ready to replay. It keeps no memory of its own, so several threads may replay it at once."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import TensorFunction
from accel_detr.common.autocast import without_autocast
from accel_detr.common.tensors import tensors_in
from accel_detr.cpu import buffers, native, recording
from accel_detr.cpu.graphs import memory
from accel_detr.cpu.graphs.recorder import Recorder, replace_leaves
from accel_detr.cpu.graphs.steps import Buffer, KernelStep, Step, TorchStep, View, needed_for
from accel_detr.cpu.native import fields
from accel_detr.engine.graphs.capture_checks import CaptureError

_CPU = torch.device("cpu")
_ARENA = 0  # its slot


class NativePointer(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "field slot offset")


class NativeStep(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("problem", ctypes.c_char_p),
        ("problem_bytes", ctypes.c_int64),
        ("pointers", ctypes.POINTER(NativePointer)),
        *fields(ctypes.c_int64, "pointer_count workspace"),
    )


class Timing(ctypes.Structure):
    _fields_ = fields(ctypes.c_int64, "nanoseconds shared_nanoseconds")


class _Slots:
    """The memory of one replay: the arena, the inputs, the outputs, and what torch's operators return."""

    def __init__(self, count: int) -> None:
        self.storages: list[Any] = [None] * count
        self.addresses = (ctypes.c_void_p * count)()

    def fill(self, slot: int, tensor: Tensor) -> None:
        self.storages[slot] = tensor.untyped_storage()
        self.addresses[slot] = self.storages[slot].data_ptr()


class CpuGraph:
    def __init__(self, function: TensorFunction, inputs: Sequence[Tensor]) -> None:
        self._pool = buffers.shared_pool()
        recorder = Recorder()
        for tensor in inputs:
            recorder.add_buffer(tensor)
        self._inputs: list[Any] = [recorder.view_of(tensor) for tensor in inputs]
        if None in self._inputs:
            raise CaptureError("an input is of a subclass of Tensor")
        with recording.by(recorder), recorder:
            results = [_own(tensor, recorder, self._inputs) for tensor in function(inputs)]
        self._outputs: list[Any] = [recorder.view_of(tensor) for tensor in results]
        self.steps = needed_for([view.buffer for view in self._outputs], recorder.steps)
        _check_data_flow(self.steps, [view.buffer for view in self._inputs])
        self._plan()
        #: Benchmarks set this to an array with a `Timing` for each step, which replays then add to.
        self.timings: Any = None

    def _plan(self) -> None:
        given = [view.buffer for view in self._inputs]
        returned = [view.buffer for step in self.steps if isinstance(step, TorchStep) for view in step.results if view]
        outputs = [view.buffer for view in self._outputs]
        self._slots = {buffer: slot for slot, buffer in enumerate(dict.fromkeys([*given, *returned, *outputs]), 1)}
        self._allocated = set(outputs).difference(returned)
        self._offsets, self.arena_bytes = memory.plan_arena(self.steps, outside=self._slots)

        ending = memory.last_uses(self.steps)
        freed = set(returned).difference(outputs)
        #: Each has the place of its first step, a torch step or an array of native ones, and the slots to empty after.
        self._runs: list[tuple[int, Any, list[int]]] = []
        first = 0
        for steps in _in_runs(self.steps):
            run = steps[0]
            if isinstance(run, KernelStep):
                run = (NativeStep * len(steps))(*map(self._native_step, steps))
            done = [self._slots[buffer] for step in steps for buffer in ending[step] if buffer in freed]
            self._runs.append((first, run, done))
            first += len(steps)

    def _place(self, buffer: Buffer) -> tuple[int, int]:
        """Return the buffer's slot, and its offset there."""
        return (self._slots[buffer], 0) if buffer in self._slots else (_ARENA, self._offsets[buffer])

    def _native_step(self, step: KernelStep) -> NativeStep:
        pointers = (NativePointer * len(step.pointers))()
        for index, (field, buffer, offset) in enumerate(step.pointers):
            slot, start = self._place(buffer)
            pointers[index] = NativePointer(field, slot, start + offset)
        workspace = self._offsets[step.workspace] if step.workspace else -1
        return NativeStep(step.address, step.problem, len(step.problem), pointers, len(pointers), workspace)

    @property
    def torch_calls(self) -> Counter[str]:
        """Return how often a replay calls each of torch's operators that have no kernel."""
        return Counter(step.name for step in self.steps if isinstance(step, TorchStep))

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        slots = _Slots(1 + len(self._slots))
        slots.fill(_ARENA, self._pool.empty(self.arena_bytes, dtype=torch.uint8))
        for view, tensor in zip(self._inputs, inputs, strict=True):
            slots.fill(self._slots[view.buffer], _laid_out_as(view, tensor))
        for buffer in self._allocated:
            slots.fill(self._slots[buffer], self._pool.empty(buffer.size, dtype=torch.uint8))

        threads, run_steps = ctypes.byref(native.threads()), native.library().run_steps
        with without_autocast(_CPU):  # the steps have its casts
            for first, run, done in self._runs:
                if isinstance(run, TorchStep):
                    self._call_torch(run, slots)
                else:
                    timings = self.timings and ctypes.byref(self.timings, first * ctypes.sizeof(Timing))
                    run_steps(run, ctypes.c_int64(len(run)), slots.addresses, timings, threads)
                for slot in done:
                    slots.storages[slot] = None
        return [self._tensor(view, slots) for view in self._outputs]

    def _call_torch(self, step: TorchStep, slots: _Slots) -> None:
        def tensors_for(value: Any) -> Any:
            return replace_leaves(value, View, lambda view: self._tensor(view, slots))

        kwargs = {name: tensors_for(value) for name, value in step.kwargs.items()}
        results = tensors_in(step.operator(*tensors_for(step.args), **kwargs))
        for view, tensor in zip(step.results, results, strict=True):
            if view is not None:
                slots.fill(self._slots[view.buffer], _laid_out_as(view, tensor))

    def _tensor(self, view: View, slots: _Slots) -> Tensor:
        slot, start = self._place(view.buffer)
        offset = start // view.dtype.itemsize + view.offset
        return torch.empty(0, dtype=view.dtype, device=_CPU).set_(
            slots.storages[slot], offset, view.shape, view.strides
        )


def _in_runs(steps: list[Step]) -> Iterator[list[Any]]:
    """Yield kernels that follow each other together, and each call of torch alone."""
    for are_kernels, group in itertools.groupby(steps, lambda step: isinstance(step, KernelStep)):
        if are_kernels:
            yield list(group)
        else:
            yield from ([step] for step in group)


def _own(result: Tensor, recorder: Recorder, inputs: list[View]) -> Tensor:
    """Return a result, or a copy of one that lies in a weight, a constant or an input."""
    buffer = recorder.buffer_of(result)
    return result.clone() if buffer is None or any(view.buffer is buffer for view in inputs) else result


def _laid_out_as(view: View, tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy of it if it does not lie in its storage as the recorded one did."""
    if tensor.shape != view.shape:
        raise RuntimeError(f"A graph has recorded a tensor of shape {view.shape}, and got one of {tensor.shape}.")
    if tensor.stride() == view.strides and tensor.storage_offset() == view.offset and not tensor.is_neg():
        return tensor
    room = torch.empty(view.buffer.size // view.dtype.itemsize, dtype=view.dtype, device=_CPU)
    return room.as_strided(view.shape, view.strides, view.offset).copy_(tensor)


def _check_data_flow(steps: list[Step], inputs: list[Buffer]) -> None:
    """Refuse steps that edit the caller's tensors, or that read what something unseen has written."""
    written = set(inputs)
    for step in steps:
        if any(buffer in inputs for buffer in step.writes):
            raise CaptureError("the model edits its inputs")
        written.update(step.writes)
        if isinstance(step, KernelStep) and not written.issuperset(step.reads):
            raise CaptureError(f"{step.name} reads a tensor that no recorded step has written")
