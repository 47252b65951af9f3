"""Runs Python as on a Gaudi machine: the stand-in is an installed package, which torch finds while it is imported.

`python -m tests.hpu.process ARGUMENTS` does that for any arguments of Python's.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.hpu import hardware

ROOT = Path(__file__).parents[2]


def install(folder, release, torch_fork=True):
    shutil.copytree(ROOT / "tests/hpu/standin", folder)
    (folder / "habana_frameworks/torch/lib").mkdir()
    (folder / "habana_frameworks/torch/lib/libhabana_pytorch_plugin.so").touch()
    build = f"+hpu_{release}.0" if torch_fork else "+cpu"
    versions = {
        "habana_torch_plugin": f"{release}.0",
        "torch": importlib.metadata.version("torch").split("+")[0] + build,
    }
    for name, version in versions.items():
        (folder / f"{name}-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {version}\n"
        (folder / f"{name}-{version}.dist-info/METADATA").write_text(metadata)
    entry_point = "[torch.backends]\ndevice_backend = habana_frameworks:autoload\n"
    (folder / f"habana_torch_plugin-{release}.0.dist-info/entry_points.txt").write_text(entry_point)


def machine(folder, release="1.22", mode=None, torch_fork=True):
    """Its environment."""
    if not folder.exists():
        install(folder, release, torch_fork)
    environment = {name: value for name, value in hardware.with_the_bridge().items() if name != "PT_HPU_LAZY_MODE"}
    return environment | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), environment["PYTHONPATH"]]).rstrip(os.pathsep),
        "STANDIN_RELEASE": release,
        "STANDIN_OWNS_THE_PROCESS": "1",
        **({"PT_HPU_LAZY_MODE": mode} if mode else {}),
    }


def run_python(tmp_path, arguments, release="1.22", mode=None, torch_fork=True):
    environment = machine(tmp_path / "site", release, mode, torch_fork)
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "accel_detr:" not in result.stderr, result.stderr  # such as a notice that graphs are paused
    return result.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        variables = machine(Path(scratch, "site"), mode=os.environ.get("PT_HPU_LAZY_MODE"))
        raise SystemExit(subprocess.run([sys.executable, *sys.argv[1:]], env=variables).returncode)
