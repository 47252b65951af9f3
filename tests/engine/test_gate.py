import contextlib

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import accel_detr
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from tests.support.tiny import cases, model_pair, padded_batch


def open_paths(module=None):
    modules = [] if module is None else [module]
    return sum(
        [
            gate.allows(path, *modules)
            for path in (FastPath.OPERATOR, FastPath.KERNEL, FastPath.SHORTCUT, FastPath.PREPARED)
        ]
    )


class Probe(nn.Module):
    def forward(self, x):
        return x + open_paths()


def _training(module):
    module.train()
    return contextlib.nullcontext()


@pytest.mark.parametrize(
    ("state", "still_open", "reason"),
    [
        (lambda module: forward_ad.dual_level(), 0, "forward-mode"),
        (lambda module: torch.enable_grad(), 1, "gradients are on"),
        (lambda module: nn.modules.module.register_module_forward_hook(print), 2, "global forward hook"),
        (_training, 3, "training mode"),
    ],
)
@torch.no_grad()
def test_each_state_closes_its_paths_with_a_reason(state, still_open, reason):
    module = nn.ReLU().eval()
    assert open_paths(module) == 4
    with state(module):
        assert [gate.allows(path, module) for path in FastPath] == [path < still_open for path in FastPath]
        assert reason in gate.obstacle(FastPath.PREPARED, module)


@torch.no_grad()
def test_a_hook_stops_only_what_would_skip_it_and_autocast_only_fp32_kernels():
    module = nn.ReLU().eval()
    module.register_forward_hook(print)
    assert [gate.allows(path, module) for path in FastPath] == [True, True, False, True]
    with torch.autocast("cpu"):
        assert gate.allows(FastPath.KERNEL)
        assert gate.obstacle(FastPath.KERNEL, float32_on=torch.device("cpu")) == "autocast is on"


@pytest.mark.parametrize(
    ("record", "still_open"),
    [
        (lambda probe, x: torch.compile(probe, backend="eager", fullgraph=True), 1),
        (lambda probe, x: torch.export.export(probe, (x,), strict=False).module(), 0),
        (lambda probe, x: torch.export.export(probe, (x,), strict=True).module(), 0),
        (lambda probe, x: torch.jit.trace(probe, x, check_trace=False), 0),
        (lambda probe, x: torch.vmap(probe), 0),
    ],
    ids=["compile", "export", "strict export", "trace", "vmap"],
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
@torch.no_grad()
def test_what_records_a_call_sees_only_what_it_can_keep(record, still_open):
    x = torch.zeros(1)
    assert record(Probe(), x)(x).item() == still_open


@cases("rt-detr")
@torch.no_grad()
def test_an_exported_model_has_none_of_our_operators(case):
    _, model = model_pair(case)
    pixels = padded_batch(model)["pixel_values"]
    program = torch.export.export(model, (pixels,), strict=False)
    assert "grid_sampler" in program.graph_module.code
    assert "accel_detr" not in program.graph_module.code


def test_explain_says_what_slowed_the_latest_call():
    _, model = model_pair()
    batch = padded_batch(model)
    model(**batch)
    assert "ran unfused, because gradients are on" in str(accel_detr.explain(model))
    with torch.no_grad():
        model.train()(**batch)
        assert "model.eval()" in accel_detr.explain(model).obstacle
        model.eval()(**batch)
    assert "latest call" not in str(accel_detr.explain(model))
