"""The choice of queries, against a stable sort."""

import random

import pytest
import torch

from accel_detr.cuda import CudaBackend
from tests.support.ops import RecordedOps


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_random_scores_with_ties_and_extremes(gpu, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    length = draw.choice([1, 31, 513, 600])
    count = draw.choice([1, draw.randint(1, length), length])
    scores = torch.randn(length, draw.randint(1, 2)).round(decimals=1).T
    for extreme in (torch.nan, torch.inf, -torch.inf, -0.0):
        scores[torch.rand(scores.shape) < 0.02] = extreme
    with RecordedOps() as ops:
        indices = CudaBackend().top_indices(scores.to(gpu), count)
    assert ops.count("accel_detr_cuda::topk") == 1
    assert torch.equal(indices.cpu(), scores.sort(dim=1, descending=True, stable=True).indices[:, :count])


@torch.no_grad()
def test_torch_takes_the_rest(gpu):
    for scores in (torch.randn(1, 40_000), torch.randn(2, 9).double(), torch.randn(0, 9)):
        with RecordedOps() as ops:
            indices = CudaBackend().top_indices(scores.to(gpu), 3)
        assert ops.count("aten::topk") == 1
        assert torch.equal(indices.cpu(), scores.topk(3).indices)
    with pytest.raises(RuntimeError, match="out of range"):
        CudaBackend().top_indices(torch.randn(1, 2, device=gpu), 3)
