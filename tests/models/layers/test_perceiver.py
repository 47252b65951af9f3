import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel_detr
from tests.support.tiny import V5, model_pair

SIZES = pytest.mark.parametrize("size", [(12, 12), (6, 14), (4, 16), (8, 8)])
# transformers 5.27's resizing of the grid [[0, 1], [2, 3]] to 2x3 and to 3x2.
WIDE = [-0.0868056, 0.5, 1.0868056, 1.9131944, 2.5, 3.0868056]
TALL = [-0.1736111, 0.8263889, 1.0, 2.0, 2.1736111, 3.1736111]


class Classifier(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels, interpolate_pos_encoding=True).logits


def grid_of(model):
    return model.perceiver.input_preprocessor.position_embeddings


@pytest.mark.parametrize(("size", "expected"), [((2, 3), WIDE), ((3, 2), TALL)])
def test_equals_stored_results_of_transformers_5(size, expected):
    stock, optimized = model_pair("perceiver")
    grid = torch.arange(4.0)[:, None].expand(4, 256)
    for model in (stock, optimized) if V5 else (optimized,):
        assert grid_of(model).interpolate_pos_encoding(grid, *size)[:, 0].tolist() == pytest.approx(expected, abs=1e-6)


@SIZES
@torch.no_grad()
def test_runs_at_other_sizes_where_stock_4_fails(size):
    stock, optimized = map(Classifier, model_pair("perceiver"))
    pixels = torch.randn(2, 3, *size)
    logits = optimized(pixels)
    if V5 or size == (8, 8):
        assert_close(logits, stock(pixels))
    elif size == (4, 16):  # as many pixels as the grid has, so stock silently uses the wrong positions
        assert not torch.allclose(logits, stock(pixels))
    else:
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            stock(pixels)


@pytest.mark.parametrize("size", [(6, 14), pytest.param((8, 8), marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_under_trace_and_compile(size):
    model = Classifier(model_pair("perceiver")[1])
    pixels = torch.randn(2, 3, *size)
    torch.compiler.reset()
    assert_close(torch.jit.trace(model, torch.randn(2, 3, *size))(pixels), model(pixels))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(pixels), model(pixels))


@torch.no_grad()
def test_a_trace_at_the_trained_size_still_resizes():
    model = Classifier(model_pair("perceiver")[1])
    pixels = torch.randn(2, 3, 5, 11)
    assert_close(torch.jit.trace(model, torch.randn(2, 3, 8, 8))(pixels), model(pixels))


def test_a_grid_that_is_not_square_is_refused():
    with pytest.raises(accel_detr.AccelDetrError, match="6 learned positions"):
        grid_of(model_pair("perceiver")[1]).interpolate_pos_encoding(torch.ones(6, 256), 3, 3)
