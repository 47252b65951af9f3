"""The thread count under a container's CPU quota, on a host of 64 cores."""

import os

import pytest
import torch

import accel_detr
from accel_detr.common import cores

V2 = {"cpu.max": "250000 100000\n"}


def v1(quota):
    return {"cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A function that writes the cgroup's files, for a process that has just started with 8 threads."""

    def write(files):
        (tmp_path / "cpu").mkdir()
        for name, text in files.items():
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    cores.limit_torch_threads.cache_clear()
    yield write
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("files", "threads", "available"),
    [
        (V2, 3, 3),
        (v1(50000), 1, 1),
        (v1(1200000), 8, 12),
        (v1(-1), 8, 64),
        ({"cpu.max": "max 100000\n"}, 8, 64),
        ({}, 8, 64),
    ],
)
def test_the_quota_limits_the_threads(container, files, threads, available):
    container(files)
    cores.limit_torch_threads()
    assert (torch.get_num_threads(), cores.available_cores()) == (threads, available)


def test_a_variable_overrides_the_quota(container, monkeypatch):
    container(V2)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    cores.limit_torch_threads()
    assert torch.get_num_threads() == 8


def test_a_detector_follows_the_quota_and_a_later_choice_stands(container, checkpoint):
    container(V2)
    detector = accel_detr.Detector.from_pretrained(checkpoint)
    assert (torch.get_num_threads(), detector.workers) == (3, 3)
    torch.set_num_threads(5)
    accel_detr.optimize(detector.model)
    assert torch.get_num_threads() == 5


def test_doctor_shows_the_quota(container, cli):
    container(V2)
    assert "3 threads (the CPU quota is 2.5 cores)" in cli("doctor")[1]
