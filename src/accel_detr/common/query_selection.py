"""Makes two forms of a model select the same queries, so that their outputs can be compared one by one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class QuerySelection(TorchFunctionMode):
    """Records a model's `topk` calls on [B,N] scores. Given the `picks` of another model, it makes them pick those.

    Two-stage models rank queries by scores that may differ by less than rounding, so equal models can pick differently.
    """

    def __init__(self, picks: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self._forced = picks
        #: For each call: all scores, and the indices that were picked.
        self.scores: list[Tensor] = []
        self.picks: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_topk = func in (torch.topk, Tensor.topk) or str(func) == "accel_detr_cuda.topk.default"
        if not is_topk or args[0].ndim != 2:
            return result
        if self._forced is not None:
            pick = self._forced[len(self.picks)]
            result = torch.return_types.topk((args[0].gather(1, pick), pick))
        self.scores.append(args[0])
        self.picks.append(result[1])
        return result
