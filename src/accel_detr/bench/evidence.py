"""Shows that a fast path really ran."""

from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorCounts(TorchDispatchMode):
    """Counts the operators that are dispatched while it is active, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[func.name()] += 1
        return func(*args, **(kwargs or {}))

    @property
    def native_kernel_calls(self) -> int:
        return sum(count for name, count in self.counts.items() if name.startswith("accel_detr::"))

    @property
    def dense_kernel_calls(self) -> Counter[str]:
        """Return how often each of the CPU's dense kernels was called."""
        prefix = "accel_detr_cpu::"
        return Counter({name.removeprefix(prefix): n for name, n in self.counts.items() if name.startswith(prefix)})

    def products_in(self, precision: str) -> int:
        """Return how many convolutions and linear layers ran on the CPU's kernels for bf16 or int8."""
        return self.dense_kernel_calls[f"convolve_{precision}"] + self.dense_kernel_calls[f"linear_{precision}"]
