"""A flag that is given twice adds to the first, or is refused."""

import pytest

from accel_detr.cli import detect, evaluate, train
from accel_detr.cli.main import main


@pytest.fixture
def parsed(monkeypatch):
    seen = []
    for command in (detect, evaluate, train):
        monkeypatch.setattr(command, "run", lambda arguments: seen.append(arguments) or 0)
    return lambda text: main(text.split()) or seen[-1]


def test_lists_add_up(parsed):
    assert parsed("detect a --classes cat --text couch dog --size 64 --size 64").classes == ["cat", "couch", "dog"]
    assert parsed("train -o r --data a --data b c").data == ["a", "b", "c"]
    assert parsed("eval --data a --precision bf16 --precision int8").precision == ["bf16", "int8"]


@pytest.mark.parametrize(
    "text",
    [
        "detect a -o a.csv --output b.csv",
        "detect a --levels 0 1 --levels 0 2",
        "detect a --graphs --no-graphs",
        "eval --annotations a --annotations b",
        "train -o r --epochs 1 --epochs 2",
        "export -o a.onnx --model a --model b",
        "bench --runs 1 --runs 2",
    ],
)
def test_other_values_are_refused(parsed, capsys, text):
    with pytest.raises(SystemExit, match="2"):
        parsed(text)
    assert "Keep one" in capsys.readouterr().err


def test_one_class_cannot_get_two_names(cli):
    assert "--classes has a=b and a=c" in cli("train", "-o", "r", "--data", "d", "--classes", "a=b", "a=c")[2]
