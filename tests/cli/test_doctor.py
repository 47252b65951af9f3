import json
import sys

from accel_detr.cli.main import main


def test_json(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"]["reference"] == {"usable": True, "remarks": []}
    assert {"torch", "transformers", "timm"} <= report["versions"].keys()
    assert "cpu" in report["devices"]
    assert report["precisions"][report["precisions"]["auto"]].startswith("usable; kernels: ")


def test_problems_come_with_their_fix_and_fail(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setenv("ACCEL_DETR_BACKEND", "tpu")
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "pip install timm" in report
    assert "Unknown ACCEL_DETR_BACKEND=tpu" in report
