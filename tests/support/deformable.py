"""Random problems for the deformable attention operator."""

import random
from dataclasses import dataclass, replace

import torch
from torch.testing import assert_close

from accel_detr.common import torch_ops
from accel_detr.cpu import CpuBackend
from accel_detr.reference import deformable as reference


@dataclass
class Problem:
    value: torch.Tensor
    shapes: list
    locations: torch.Tensor
    weights: torch.Tensor
    points: list
    discrete: bool = False

    def solve(self, function):
        """The output, and the gradients of value, locations and weights."""
        value, locations, weights = (t.detach().requires_grad_() for t in (self.value, self.locations, self.weights))
        output = function(value, self.shapes, locations, weights, self.points, self.discrete)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        return output, *torch.autograd.grad(output, (value, locations, weights), upstream.to(output), allow_unused=True)

    def exact(self):
        tensors = {name: getattr(self, name).double() for name in ("value", "locations", "weights")}
        return replace(self, **tensors).solve(reference.deformable_attention)


def problem(batch=2, queries=7, heads=2, channels=8, shapes=((5, 4), (2, 3)), points=(3, 2), discrete=False):
    grid = (batch, queries, heads, sum(points))
    # Never on a pixel's centre or edge, where a gradient or a discrete choice jumps; many lie off the map.
    sizes = torch.tensor([[w, h] for (h, w), count in zip(shapes, points, strict=True) for _ in range(count)]).view(
        -1, 2
    )
    half_pixels = (torch.rand(*grid, 2) * (2 * sizes + 8) - 4).floor() + 0.05 + 0.9 * torch.rand(*grid, 2)
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, channels)
    return Problem(
        value, list(shapes), half_pixels / (2 * sizes.clamp(min=1)), torch.randn(grid), list(points), discrete
    )


def random_problem(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    levels = draw.randint(1, 6)
    return problem(
        batch=draw.randint(1, 3),
        queries=draw.choice([1, 5, 33, 300]),
        heads=draw.choice([1, 3, 8]),
        channels=draw.choice([1, 3, 4, 8, 16, 21, 32, 53, 80]),
        shapes=[(draw.randint(1, 12), draw.randint(1, 12)) for _ in range(levels)],
        points=[draw.choice([1, 2, 4, 4, 7, 19]) for _ in range(levels)],
        discrete=draw.random() < 0.3,
    )


def kernel(*arguments):
    """The native kernel, with no fallback."""
    assert CpuBackend().build_kernels(torch.device("cpu")) is None
    return torch_ops.deformable_attention(*arguments)


def assert_solved(actual, exact):
    """To fp32 sums, rounded once to each result's type."""
    for got, wanted in zip(actual, exact, strict=True):
        assert (got is None) == (wanted is None)
        if got is not None:
            scale = wanted.abs().max().item() if wanted.numel() else 1
            assert_close(got.double(), wanted, rtol=torch.finfo(got.dtype).eps, atol=1e-5 * max(scale, 1))
