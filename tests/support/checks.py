"""Assertions that hold an optimized model to a stock one."""

import contextlib
import itertools
from unittest import mock

import torch

from accel_detr.backend import Backend
from accel_detr.bench.agreement import TOLERANCES, compare_outputs, run_alike
from accel_detr.bench.stock import stock_loss
from accel_detr.losses.d_fine import DFineCriterion
from tests.support.rectifiers import RecordedRectifiers, SameRectifiers
from tests.support.tiny import V5, padded_batch, random_labels


@torch.no_grad()
def assert_same_outputs(stock, optimized, inputs=None):
    inputs = padded_batch(stock) if inputs is None else inputs
    differences = compare_outputs(lambda: stock(**inputs), lambda: optimized(**inputs), half=False)
    assert differences
    assert all(gap.largest <= gap.allowed for gap in differences.values()), differences


def assert_same_gradients(stock, optimized, tolerance=2e-3):
    expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    actual = {name: p.grad for name, p in optimized.named_parameters() if p.grad is not None}
    assert expected.keys() == actual.keys()
    # Some gradients, such as those of key biases, are zero but for rounding.
    floor = 1e-4 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    assert floor > 0
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * (gradient.norm() + floor), name


def with_current_loss(stock):
    """4.55 drops D-FINE's auxiliary losses where there is no denoising, so it gets our criterion, tested elsewhere."""
    if not V5 and stock.config.model_type == "d_fine":
        stock.loss_function = DFineCriterion(Backend().linear_assignment)
    if stock.config.model_type == "deimv2" and not hasattr(stock, "_runtime"):
        stock.loss_function = stock_loss(stock.config)  # which breaks ties in one way
    return stock


def assert_same_training(stock, optimized, tolerance=2e-3, same_rectifiers=False):
    """The same loss and gradients. Families that take no box labels are pulled along fixed random directions."""
    inputs = padded_batch(with_current_loss(stock))
    if stock.config.model_type not in ("omdet-turbo", "mask2former"):
        inputs["labels"] = random_labels()

    def forward(model):
        torch.manual_seed(0)
        if not same_rectifiers:
            return model.train()(**inputs)
        with rectifiers.recording() if model is optimized else SameRectifiers(rectifiers.masks):
            return model.train()(**inputs)

    rectifiers = RecordedRectifiers()
    losses = []
    for outputs in run_alike(lambda: forward(stock), lambda: forward(optimized)):
        if "labels" in inputs:
            terms = {name: term for name, term in outputs["loss_dict"].items() if V5 or "cardinality" not in name}
            losses.append({"loss": outputs["loss"], **terms})
        else:
            torch.manual_seed(0)
            heads = [outputs[name] for name in TOLERANCES if name in outputs]
            losses.append({"loss": sum((head * torch.randn(head.shape)).mean() for head in heads)})
        losses[-1]["loss"].backward()
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-3, atol=1e-4)
    assert_same_gradients(stock, optimized, tolerance)


def assert_survives_diverged_predictions(model, inputs, labels):
    """With NaN or infinity in some logits or boxes, a step ends, and matches each label to a query of its own."""
    backend, matchings = model._runtime.backend, []
    solve = type(backend).linear_assignment

    def recorded(*arguments):
        matchings.append(solve(*arguments))
        return matchings[-1]

    heads = ("class_labels_classifier", "class_embed", "bbox_predictor", "bbox_embed")
    for head, junk in itertools.product(heads, (torch.nan, torch.inf)):
        layers = [m for name, m in model.named_modules() if head in name and isinstance(m, torch.nn.Linear)]
        if not layers:
            continue

        def spoil(layer, inputs, output, junk=junk):
            return output + torch.where(torch.rand_like(output) < 0.3, junk, 0)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(type(backend), "linear_assignment", recorded))
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(spoil))
            loss = model.train()(**inputs, labels=labels).loss
        model.zero_grad()
        loss.backward()
        # `train` stops at a loss that is not finite.
        assert not loss.isfinite() or all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert len(matchings) == 4
    counts = [len(label["boxes"]) for label in labels]
    for matching in matchings:
        for row, count in zip(matching.tolist(), itertools.cycle(counts)):
            assert len(set(row[:count]) & set(range(model.config.num_queries))) == count
