"""On a Gaudi machine, the other tests and their children must not see the bridge."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.hpu import hardware
from tests.hpu.process import run_python


@pytest.mark.slow
def test_transformers_sees_an_installed_stand_in(tmp_path):
    program = "import transformers.utils as u, torch; print(u.is_torch_hpu_available(), torch.compile.__module__)"
    assert run_python(tmp_path, ["-c", program]).split() == ["True", "transformers.utils.import_utils"]


@pytest.mark.skipif(not hardware.is_installed(), reason="CI runs this with the stand-in installed")
def test_neither_this_process_nor_a_child_sees_it(tmp_path):
    assert transformers.TrainingArguments(tmp_path, report_to=[]).device.type == "cpu"
    assert torch.compile.__module__ == "torch"
    program = "import importlib.util, torch; assert not importlib.util.find_spec('habana_frameworks')"
    subprocess.run([sys.executable, "-c", program], check=True)
