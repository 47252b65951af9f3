import contextlib

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from habana_frameworks.torch import core
from tests.hpu.native_ops import falls_back

_recipes = set()


class _Metric(TorchDispatchMode):
    """Counts operators that are not native, or sequences of operators and shapes that are new."""

    def __init__(self, name):
        super().__init__()
        self._name, self._pending, self._total = name, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._total += self._name == "cpu_fallback" and falls_back(func, args)
        self._pending.append((func, *(getattr(leaf, "shape", None) for leaf in tree_leaves(args))))
        return func(*args, **(kwargs or {}))

    def flush(self):
        if self._name == "graph_compilation":
            self._total += tuple(self._pending) not in _recipes
            _recipes.add(tuple(self._pending))
        self._pending = []

    def stats(self):
        return [("TotalNumber", self._total)]


@contextlib.contextmanager
def metric_localcontext(name):
    with _Metric(name) as metric:
        core.listeners.append(metric.flush)
        try:
            yield metric
        finally:
            core.listeners.remove(metric.flush)
            metric.flush()
