import runpy
import sys
from pathlib import Path

from tests.support.example import EXAMPLE
from tests.support.photos import write_json
from tests.support.shapes import distance, save_model, weights, write_split


def test_it_trains_and_saves(tmp_path, monkeypatch):
    document = write_split(tmp_path / "images", 4, sizes=((96, 64), (64, 80)))
    document["annotations"] = [note | {"category_id": 1, "area": 1} for note in document["annotations"]]
    paths = {"model": save_model(tmp_path / "model"), "annotations": write_json(tmp_path / "a.json", document)}
    paths |= {"images": tmp_path / "images", "output": tmp_path / "out"}
    monkeypatch.setattr(sys, "argv", ["", *(f"--{name}={path}" for name, path in paths.items())])
    runpy.run_path(str(Path(EXAMPLE).with_name("own_trainer.py")))
    assert 0 < distance(weights(paths["model"]), weights(paths["output"])) < 1
