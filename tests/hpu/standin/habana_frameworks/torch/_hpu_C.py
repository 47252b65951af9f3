"""The native side of graphs. As in the bridge, the whole process has one capture."""

import contextlib
import threading

import torch

from habana_frameworks.torch.utils.internal import is_lazy
from tests.hpu.native_ops import falls_back
from tests.support.host import PythonReads
from tests.support.recording import Recording

#: The graph that is being captured.
capturing = None


class HPUGraph:
    def __init__(self):
        if not is_lazy():
            raise RuntimeError("HPUGraph is supported only in lazy mode")
        self.recording, self.modes, self.thread = Recording(), contextlib.ExitStack(), threading.current_thread()
        self.frozen, self.length = [], None


def flush():
    """Runs the pending work, which joins the capture whichever thread it came from."""
    if capturing and capturing.thread is not threading.current_thread():
        capturing.frozen.append("another thread's work")


def capture_begin(graph, dry_run):
    global capturing
    if capturing:
        raise RuntimeError("Stream capture is already in progress")
    capturing = graph
    graph.modes.enter_context(PythonReads(graph.frozen))
    graph.modes.enter_context(graph.recording)


def abandon_capture():
    global capturing
    if capturing:
        capturing.modes.close()
    capturing = None


def capture_end(graph):
    abandon_capture()
    if graph.frozen:
        raise RuntimeError(f"a graph would freeze {graph.frozen}")
    for step in graph.recording.steps:
        if falls_back(step.func):
            raise RuntimeError(f"cpu fallback is not supported during hpu graph capturing: {step.func}")


def replay(graph, asynchronous):
    flush()
    graph.recording.replay(graph.length)


def destroy(graph):
    """This ends the capture of any other graph, in silence."""
    if capturing and capturing.length is None:
        capturing.length = len(capturing.recording.steps)


def get_user_input_match_indices(graph):
    return set()


def get_view_hash(tensor):
    return tensor._is_view()


def is_autocast_hpu_enabled():
    return torch.is_autocast_enabled("cpu")
