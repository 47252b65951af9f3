from benchmarks import gaudi
from tests.support.tiny import stock_model


def test_the_benchmark_runs(standin, capsys):
    standin()
    gaudi.main(stock_model(shallow=True), (64, 64), runs=1, upstream=lambda model: ("stock", model))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "GAUDI2,",
        "stock",
        "accel_detr",
        "optimum-habana's",
        "Our",
    ]
