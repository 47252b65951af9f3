"""The thread count under a container's CPU quota, in new processes that are shown a host of 64 cores."""

import os
import subprocess
import sys

import pytest

_ON_A_LARGE_HOST = """
import builtins, io, os, sys, torch

files, real_open, real_exists = eval(sys.argv[1]), builtins.open, os.path.exists
builtins.open = lambda path, *a, **k: io.StringIO(files[path]) if path in files else real_open(path, *a, **k)
os.path.exists = lambda path: path in files if str(path).startswith("/sys/fs/cgroup") else real_exists(path)
os.cpu_count, os.sched_getaffinity = lambda: 64, lambda pid: set(range(64))
torch.set_num_threads(8)
"""
_V2 = {"/sys/fs/cgroup/cpu.max": "250000 100000\n"}
_V1 = {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


def run(code, files, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", _ON_A_LARGE_HOST + code, repr(files)]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("files", "variables", "threads"),
    [(_V1, {}, 1), ({"/sys/fs/cgroup/cpu.max": "max 100000\n"}, {}, 8), (_V2, {"OMP_NUM_THREADS": "8"}, 8)],
)
def test_the_quota_limits_the_threads_unless_a_variable_sets_them(files, variables, threads):
    code = "from accel_detr.common import cores; cores.limit_torch_threads(); print(torch.get_num_threads())"
    assert int(run(code, files, **variables)) == threads


def test_a_detector_follows_the_quota_and_a_later_choice_stands(checkpoint):
    code = f"""
import accel_detr
detector = accel_detr.Detector.from_pretrained({str(checkpoint)!r})
print(torch.get_num_threads(), detector.workers)
torch.set_num_threads(5)
accel_detr.optimize(detector.model)
print(torch.get_num_threads())
"""
    assert run(code, _V2).split() == ["3", "3", "5"]


def test_doctor_shows_the_quota():
    output = run("from accel_detr.cli.main import main; main(['doctor'])", _V2)
    assert "3 threads (a CPU quota or affinity mask allows 3 of 64 cores)" in output
