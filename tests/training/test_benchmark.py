import pytest

from accel_detr.labels.coco import read_coco
from benchmarks import fine_tuning
from tests.support.photos import photo
from tests.support.shapes import save_model


@pytest.fixture
def voc(tmp_path):
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    things = [("cell", corners.format(10, 5, 50, 35)), ("dot", corners.format(7, 7, 7, 7))]
    for split in ("train", "val"):
        (tmp_path / f"ImageSets/Main/{split}.txt").write_text(f"{split}0\n")
        photo(seed=len(split)).save(tmp_path / f"JPEGImages/{split}0.jpg")
        objects = "".join(f"<object><name>{name}</name><bndbox>{box}</bndbox></object>" for name, box in things)
        (tmp_path / f"Annotations/{split}0.xml").write_text(f"<annotation>{objects}</annotation>")
    return tmp_path


@pytest.mark.parametrize("recipe", ["accel_detr", "guide"])
def test_both_recipes_give_a_curve_on_the_converted_labels(voc, recipe, tmp_path_factory):
    fine_tuning.to_coco(voc, converted := tmp_path_factory.mktemp("coco"))
    dataset = read_coco(converted / "val.json", voc / "JPEGImages")
    assert (dataset.classes, [note.box for note in dataset.images[0].annotations]) == (["cell"], [(10, 5, 50, 35)])
    options = ["--model", str(save_model(voc / "model")), "--size", "64", "--epochs", "2"]
    assert len(fine_tuning.main([str(voc), recipe, *options])) == 3
