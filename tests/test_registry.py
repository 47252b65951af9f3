import sys
import textwrap

import pytest
import torch

import accel_detr
from accel_detr import registry
from accel_detr.cli.main import main
from tests.support.checks import assert_same_outputs
from tests.support.tiny import model_pair, stock_model

CPU = torch.device("cpu")

PLUGIN = """
from accel_detr import Backend

class Fast(Backend):
    name, priority, device_type = "fast", 50, "cpu"
    attention_calls = 0

    def attention(self, *args):
        Fast.attention_calls += 1
        return super().attention(*args)

class Absent(Backend):
    name, priority, device_type = "absent", 99, "xpu"

    def unavailable_reasons(self):
        return ["no card found; plug one in"]
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A package that is really installed, as far as importlib.metadata can tell."""
    (tmp_path / "outside_backends.py").write_text(PLUGIN)
    info = tmp_path / "outside_backends-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside-backends\nVersion: 1.0\n")
    points = """
        [accel_detr.backends]
        fast = outside_backends:Fast
        absent = outside_backends:Absent
        broken = no_such_module:Backend
        cpu = outside_backends:Fast
    """
    (info / "entry_points.txt").write_text(textwrap.dedent(points))
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("outside_backends")
    del sys.modules["outside_backends"]


def test_auto_takes_the_cpu_backend_for_a_model_on_the_cpu():
    assert registry.select("auto", CPU).backend.name == "cpu"


def test_a_model_on_an_accelerator_stays_there():
    device = torch.device("mps")
    selection = registry.select("auto", device)
    assert selection.backend.device_for(device) == device
    assert "not cpu: the model is on mps" in selection.reason


def test_the_environment_overrides_auto_but_not_a_name(monkeypatch):
    monkeypatch.setenv("ACCEL_DETR_BACKEND", "reference")
    assert registry.select("auto", CPU).backend.name == "reference"
    assert registry.select("cpu", CPU).backend.name == "cpu"
    monkeypatch.setenv("ACCEL_DETR_BACKEND", "tpu")
    with pytest.raises(accel_detr.BackendUnavailableError, match=r"ACCEL_DETR_BACKEND=tpu.*auto, cpu.*reference"):
        registry.select("auto", CPU)


def test_an_outside_backend_is_chosen_and_used(plugin):
    stock, optimized = model_pair(backend="auto")
    assert_same_outputs(stock, optimized)
    assert plugin.Fast.attention_calls == 6
    assert "not absent: no card found" in accel_detr.explain(optimized).backend_reason
    assert type(registry.select("cpu", CPU).backend).__name__ == "CpuBackend"


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(("name", "reason"), [("absent", "plug one in"), ("broken", "No module named")])
def test_a_backend_asked_for_by_name_raises_with_its_reasons(name, reason):
    with pytest.raises(accel_detr.BackendUnavailableError, match=reason):
        accel_detr.optimize(stock_model(), name)


def test_local_rank_picks_the_device(plugin, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert plugin.Absent().device_for(CPU) == torch.device("xpu:3")
    assert plugin.Absent().device_for(torch.device("xpu:1")) == torch.device("xpu:1")


@pytest.mark.usefixtures("plugin")
def test_doctor_gives_each_backend_its_reasons(capsys):
    assert main(["doctor"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert f"torch {torch.__version__}" in report
    assert "absent not usable; no card found; plug one in" in report
    assert "broken not usable; no_such_module:Backend failed to load" in report
    assert "cpu usable" in report
    assert "auto fast" in report
