import torch
from torch.utils._pytree import tree_flatten

from habana_frameworks.torch.utils.internal import is_lazy
from tests.hpu.native_ops import falls_back
from tests.support.host import PythonReads
from tests.support.recording import Recording

capturing = False


def _capture(forward, args, kwargs):
    global capturing
    if not is_lazy():
        raise RuntimeError("HPUGraph is supported only in lazy mode")
    if capturing:
        raise RuntimeError("Stream capture is already in progress")
    capturing, reads = True, []
    with PythonReads(reads), Recording() as recording:
        outputs = forward(*args, **kwargs)
    capturing = False  # not in a `finally`, as in the bridge
    if reads:
        raise RuntimeError(f"a graph would freeze {reads}")
    for step in recording.steps:
        if falls_back(step.func):
            raise RuntimeError(f"cpu fallback is not supported during hpu graph capturing: {step.func}")
    return recording, outputs


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    """The first call's inputs become the graph's buffers, and every replay returns the same outputs."""
    cache, plain = {}, module.forward

    def forward(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))
        described = [(leaf.shape, leaf._is_view()) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        key = (str(structure), *described, torch.is_autocast_enabled("cpu"))
        if key not in cache:
            if len(cache) == max_graphs:
                return plain(*args, **kwargs)
            cache[key] = (leaves, *_capture(plain, args, kwargs))
            return cache[key][2]
        buffers, recording, outputs = cache[key]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            if torch.is_tensor(leaf):
                buffer.copy_(leaf)
        recording.replay()
        return outputs

    module.forward, module.clear_cache = forward, cache.clear
    return module
