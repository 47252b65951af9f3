"""What a program could import from the release, and the flags that it could pass."""

import importlib
import json
import subprocess
import sys
from operator import attrgetter

import pytest

import accel_detr
from tests.released.make_public_names import FILE, arguments_of, flags

RELEASED = json.loads(FILE.read_text())


def takes_every_call_of(old, new):
    old, new = old.split(), new.split()
    by_place = [[name.rstrip("=") for name in names if not name.startswith("*")] for names in (old, new)]
    is_kept = all(name in new or f"{name}=" in new for name in old)
    added = [name for name in new if name not in old and name.rstrip("=") not in old]
    in_order = by_place[1][: len(by_place[0])] == by_place[0]
    return is_kept and in_order and all(name.endswith("=") or name.startswith(("**", "...")) for name in added)


def test_the_comparison_of_arguments_can_fail():
    assert takes_every_call_of("a b= *c", "a= b= d= *c *e=")
    assert not any(takes_every_call_of("a b=", new) for new in ("a", "a b", "a c= b=", "a b= *c", "a *b=", "x b="))


@pytest.mark.parametrize("path", RELEASED["modules"])
def test_every_name_is_there_and_takes_its_arguments(path):
    module = importlib.import_module(path)
    for name, arguments in RELEASED["modules"][path].items():
        value = attrgetter(name)(module)
        assert arguments is None or takes_every_call_of(arguments, arguments_of(value)), name


def test_every_flag_is_there():
    now = flags()
    for command, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(now[command].split())


def test_a_moved_module_is_the_same_object_however_it_is_reached():
    script = """
import sys, accel_detr
assert "torch" not in sys.modules
from accel_detr.models.fusion.plan import Plan
from accel_detr.models import loading
import accel_detr.graphs, accel_detr.engine.graphs
assert accel_detr.graphs is accel_detr.engine.graphs and loading is accel_detr.checkpoints.loading
assert Plan is accel_detr.engine.fusion.plan.Plan
assert accel_detr.models.synthetic.__name__ == "accel_detr.bench.synthetic"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(accel_detr, "no_such_module")


def test_the_retired_names_still_answer():
    import torch
    from accel_detr.library import needs_plain_pytorch
    from accel_detr.models.dense import may_skip_calls
    from accel_detr.models.runtime import PRECISIONS

    assert PRECISIONS["bf16"] == torch.bfloat16
    assert not needs_plain_pytorch()
    assert torch.vmap(lambda x: x + needs_plain_pytorch())(torch.zeros(1)) == 1
    assert not may_skip_calls()
    assert torch.no_grad()(may_skip_calls)(torch.nn.ReLU())
