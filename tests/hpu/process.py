"""Runs Python as on a Gaudi machine: the stand-in is an installed package, which torch finds while it is imported."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install(folder, release, torch_fork=True):
    shutil.copytree(ROOT / "tests/hpu/standin", folder)
    (folder / "habana_frameworks/torch/lib").mkdir()
    (folder / "habana_frameworks/torch/lib/libhabana_pytorch_plugin.so").touch()
    versions = {"habana_torch_plugin": f"{release}.0"}
    if torch_fork:
        versions["torch"] = importlib.metadata.version("torch").partition("+")[0] + f"+hpu_{release}.0"
    for name, version in versions.items():
        (folder / f"{name}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {version}\n"
        (folder / f"{name}-{version}.dist-info/METADATA").write_text(metadata)
    entry_point = "[torch.backends]\ndevice_backend = habana_frameworks:autoload\n"
    (folder / f"habana_torch_plugin-{release}.0.dist-info/entry_points.txt").write_text(entry_point)


def run_python(tmp_path, arguments, release="1.22", mode=None, torch_fork=True):
    install(tmp_path / "site", release, torch_fork)
    environment = {name: value for name, value in os.environ.items() if name != "PT_HPU_LAZY_MODE"} | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "STANDIN_RELEASE": release,
        "STANDIN_OWNS_THE_PROCESS": "1",
        **({"PT_HPU_LAZY_MODE": mode} if mode else {}),
    }
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "accel_detr:" not in result.stderr, result.stderr  # such as a notice that graphs are paused
    return result.stdout
