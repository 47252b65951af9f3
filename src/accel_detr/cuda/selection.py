"""Launches csrc/selection.cu, with which a two-stage model picks its queries. torch gives each image only one block."""

import ctypes

import torch
from torch import Tensor

from accel_detr.cuda import driver, kernels
from accel_detr.cuda.nvrtc import Variant

_THREADS = 256
#: At worst, every score of a row is compared with every other.
_MOST_COMPARISONS = 2**30


class Selection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("scores", "values", "indices")),
        *((name, ctypes.c_int32) for name in ("rows", "length", "count")),
    )


def fits(scores: Tensor, count: int) -> bool:
    rows, length = scores.shape
    return scores.dtype == torch.float32 and 0 < count <= length and 0 < rows * length**2 <= _MOST_COMPARISONS


def _new_results(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.new_empty(len(scores), count), scores.new_empty(len(scores), count, dtype=torch.long)


def _select(module: driver.Module, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    scores = scores.contiguous()
    values, indices = _new_results(scores, count)
    argument = Selection(scores.data_ptr(), values.data_ptr(), indices.data_ptr(), *scores.shape, count)
    module.launch("select_largest", -(-32 * scores.numel() // _THREADS), _THREADS, argument, overlaps=True)
    return values, indices


def _is_right(module: driver.Module, device: torch.device) -> bool:
    scores = torch.randn(2, 45, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    _, indices = _select(module, scores.to(device), 7)
    return torch.equal(indices.cpu(), scores.topk(7).indices)


KERNEL = kernels.Kernel(Variant("selection.cu", ()), ("select_largest",), _is_right)


# As an operator, so that profilers, fake tensors and `QuerySelection` see it.
def _topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _select(kernels.module(KERNEL, scores.device), scores, count)


_library = torch.library.Library("accel_detr_cuda", "FRAGMENT")
_library.define("topk(Tensor scores, int count) -> (Tensor, Tensor)")
_library.impl("topk", _topk, "CompositeExplicitAutograd")
torch.library.register_fake("accel_detr_cuda::topk", _new_results, lib=_library)

topk = torch.ops.accel_detr_cuda.topk.default
