"""What one photo does not need is neither imported, asked for nor kept."""

import gc
import json
import os
import socket
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers

from accel_detr import Detector
from accel_detr.cli.main import main
from accel_detr.cpu.convolution import NativeConv
from tests.support.photos import photo, save_checkpoint
from tests.support.tiny import cases, model_pair, padded_batch

UNNEEDED = ["datasets", "matplotlib", "onnx", "pycocotools", "supervision", "trackers", "transformers.trainer"]
if not transformers.__version__.startswith("4."):  # with it, torchvision and scikit-learn import these
    UNNEEDED += ["av", "pandas"]
SCRIPT = """
import gc, json, sys
from accel_detr.cli.main import main
try:
    code = main()
finally:
    print(json.dumps([list(sys.modules), gc.isenabled(), gc.get_freeze_count()]))
sys.exit(code)
"""


def run(*arguments, **variables):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout, *json.loads(result.stdout.splitlines()[-1])


@pytest.fixture
def snapshot(tmp_path):
    """A model as the hub's cache holds it."""
    repository = tmp_path / "hub/models--someone--detector"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    save_checkpoint(repository / "snapshots" / ("a" * 40))
    return repository / "snapshots" / ("a" * 40)


def test_help_imports_nothing_heavy():
    output, modules, *_ = run("detect", "--help")
    assert "--threshold" in output
    assert not {"torch", "transformers", "numpy", "PIL"} & set(modules)


def test_a_cached_model_needs_neither_the_hub_nor_the_other_commands(snapshot, tmp_path):
    photo().save(tmp_path / "photo.png")
    with socket.create_server(("127.0.0.1", 0)) as hub:  # which never answers
        variables = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        variables |= {"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        output, modules, collects, frozen = run(
            "detect", tmp_path / "photo.png", "--model", "someone/detector", "--threshold", 0, **variables
        )
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert len(output.splitlines()) == 15
    ours = [f"accel_detr.{name}" for name in ("training.job", "exporting", "bench", "evaluation")]
    assert not {*UNNEEDED, *ours} & set(modules)
    assert collects
    assert frozen > 100_000


def test_a_program_that_calls_main_keeps_its_garbage_collection(snapshot, tmp_path):
    photo().save(tmp_path / "photo.png")
    before = gc.get_freeze_count()
    assert main(["detect", str(tmp_path / "photo.png"), "--model", str(snapshot)]) == 0
    assert gc.isenabled()
    assert gc.get_freeze_count() <= before


@cases("detr", "deformable", "rt-detr", "d-fine", "lw-detr", "rf-detr")
def test_for_one_image_the_results_have_the_same_bits(case):
    _, model = model_pair(case, backend="cpu")
    inputs = padded_batch(model)
    with torch.no_grad():
        with Detector.for_one_image(SimpleNamespace(model=model, tile=None, _prompted=False)):
            assert not model._runtime.keeps_weights
            once = model(**inputs)
        kept = model(**inputs)
    assert torch.equal(once.logits, kept.logits)
    assert torch.equal(once.pred_boxes, kept.pred_boxes)


def test_for_one_image_the_kernels_run_and_their_weights_are_not_kept(snapshot, monkeypatch):
    monkeypatch.setenv("ACCEL_DETR_DENSE_KERNELS", "1")
    detector, used, call = Detector.from_pretrained(snapshot, backend="cpu", threshold=0), [], NativeConv.__call__
    monkeypatch.setattr(
        NativeConv, "__call__", lambda self, *a, **k: used.append(weakref.ref(self)) or call(self, *a, **k)
    )
    with detector.for_one_image():
        once = detector(photo())
        assert used
        assert not any(conv() for conv in used)
    count = len(used)
    assert detector(photo()).to_dict() == once.to_dict()
    assert sum(conv() is not None for conv in used) == count
