import functools

import torch
from torch.utils._pytree import tree_flatten

from habana_frameworks.torch import _hpu_C


class HPUGraph:
    def __init__(self):
        self.native = _hpu_C.HPUGraph()

    def __del__(self):
        _hpu_C.destroy(self)


def _replaying(plain, cache, max_graphs):
    """The first call's inputs become the graph's buffers, and every replay returns the same outputs."""

    def forward(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))
        described = [(leaf.shape, _hpu_C.get_view_hash(leaf)) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        key = (str(structure), *described, _hpu_C.is_autocast_hpu_enabled())
        if key not in cache:
            if len(cache) == max_graphs:
                return plain(*args, **kwargs)
            graph = HPUGraph()
            _hpu_C.capture_begin(graph.native, False)
            outputs = plain(*args, **kwargs)
            _hpu_C.capture_end(graph.native)  # not in a `finally`, as in the bridge
            cache[key] = leaves, graph, outputs
            return outputs
        buffers, graph, outputs = cache[key]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            if torch.is_tensor(leaf):
                buffer.copy_(leaf)
        _hpu_C.replay(graph.native, False)
        return outputs

    return forward


def wrap_in_hpu_graph_func(func, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    return _replaying(func, {}, max_graphs)


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    cache = {}
    module.forward = functools.wraps(module.forward)(_replaying(module.forward, cache, max_graphs))
    module.clear_cache = cache.clear
    return module
