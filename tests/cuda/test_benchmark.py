import pytest

from benchmarks import gpu
from tests.cuda import rehearsal


@pytest.mark.exhaustive
def test_the_benchmark_runs_and_checks_every_peer(emulator, capsys):
    gpu.main(rehearsal.Toy(), [])
    report = capsys.readouterr().out
    assert report.count("optimized, graphs, without the kernel") == 2
    assert report.count("(chosen)") == report.count("stock, compiled") == 4
    assert report.count("SciPy") == 2
