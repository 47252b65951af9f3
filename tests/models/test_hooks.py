"""A module that has a hook runs as stock's would."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import accel_detr
from accel_detr.common.query_selection import QuerySelection
from tests.support import tiny

FAMILIES = ("detr", "deformable-two-stage", "lw-detr")
EACH = tiny.cases(*FAMILIES, exhaustive=tiny.DETECTORS)
#: docs/families.md: the positions of stages that nobody reads are not computed.
UNUSED = ("SinePositionEmbedding", "LearnedPositionEmbedding", "ConvModel")


def eager_pair(case):
    pair = tiny.stock_model(case), tiny.stock_model(case)
    for model in pair:
        if tiny.V5:
            model.set_attn_implementation("eager")
    return pair[0], accel_detr.optimize(pair[1])


def by_class(model):
    groups = {}
    for name, module in model.named_modules():
        if name and not type(module).__name__.endswith(UNUSED):
            groups.setdefault(type(module).__name__, []).append(name)
    return groups


def described(outputs):
    tensors = [
        leaf for leaf in tree_leaves(dict(outputs) if isinstance(outputs, dict) else outputs) if torch.is_tensor(leaf)
    ]
    return [(tensor.shape, tensor.is_contiguous()) for tensor in tensors]


def observe(model, names, inputs, backward=False):
    seen, hooks = {}, []
    for name in names:
        module = model.get_submodule(name)
        register = module.register_full_backward_hook if backward else module.register_forward_hook
        hooks.append(register(lambda _, __, outputs, name=name: seen.update({name: described(outputs)})))
    try:
        outputs = model(**inputs)
        if backward:
            sum(v.nan_to_num(0, 0, 0).sum() for v in outputs.values() if getattr(v, "requires_grad", False)).backward()
    finally:
        for hook in hooks:
            hook.remove()
    return seen


@EACH
@torch.no_grad()
def test_forward_hooks_see_the_same_tensors(case):
    stock, optimized = eager_pair(case)
    inputs, faults = tiny.padded_batch(stock), []
    for kind, names in by_class(stock).items():
        expected, actual = (observe(model, names, inputs) for model in (stock, optimized))
        for name, tensors in expected.items():
            if [shape for shape, _ in tensors] != [shape for shape, _ in actual.get(name, [])]:
                faults.append((kind, "other shapes", tensors, actual.get(name)))
            elif any(len(s) == 4 and was > now for (s, was), (_, now) in zip(tensors, actual[name], strict=True)):
                faults.append((kind, "cannot be viewed"))
    assert not faults


@EACH
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_backward_hooks_fire_in_training(case):
    stock, optimized = (model.train() for model in eager_pair(case))
    inputs, faults = tiny.padded_batch(stock), []
    for kind, names in by_class(stock).items():
        try:
            expected = observe(stock, names, inputs, backward=True)
        except RuntimeError:  # stock edits that output in place
            continue
        faults += [kind] * bool(expected.keys() - observe(optimized, names, inputs, backward=True).keys())
    assert not faults


@tiny.cases("detr", "deformable")
def test_a_loss_made_in_a_hook_on_the_last_norm_gives_stocks_gradients(case):
    gradients = []
    for model in tiny.model_pair(case):
        penalties, norm = [], model.model.encoder.layers[0].final_layer_norm
        norm.register_forward_hook(lambda _, __, output, kept=penalties: kept.append(output.square().mean()))
        (model.train()(**tiny.padded_batch(model)).logits.mean() + penalties[0]).backward()
        gradients.append(norm.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@tiny.cases("deformable", "rt-detr", "rt-detr-v2", "d-fine", "lw-detr", "grounding-dino")
def test_returned_sampling_weights_can_retain_their_gradient(case):
    gradients, selection = [], QuerySelection()
    for model in tiny.model_pair(case) if case == "grounding-dino" else eager_pair(case):
        with QuerySelection(selection.picks or None) as selection:
            outputs = model(**tiny.padded_batch(model), output_attentions=True)
        weights = (outputs.get("cross_attentions") or outputs.decoder_attentions[-1])[0]
        weights.retain_grad()
        outputs.last_hidden_state[..., 0].sum().backward()
        gradients.append(weights.grad)
    assert gradients[0].abs().sum() > 0
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@tiny.cases("rt-detr", "d-fine", "rf-detr", "mask2former")
@torch.no_grad()
def test_returned_maps_can_be_viewed(case):
    expected, actual = (described(m(**tiny.padded_batch(m), output_hidden_states=True)) for m in tiny.model_pair(case))
    assert any(len(shape) == 4 for shape, _ in actual)
    assert [now for (_, was), (_, now) in zip(expected, actual, strict=True) if was > now] == []
