import pytest
import supervision

from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels, training_splits
from tests.support.labels import CLASSES, as_read, random_labels, write, write_yolo
from tests.support.splits import read_split

TRAIN, VAL = random_labels(0), random_labels(1)
NAMES = "names: [cat, potted plant, 猫]\n"
ULTRALYTICS, ROBOFLOW = "{kind}/{split}", "{split}/{kind}"


def lay_out(root, layout=ULTRALYTICS, val="val", text=NAMES + "train: images/train\nval: images/val"):
    for split, labels in (("train", TRAIN), (val, VAL)):
        write_yolo(*(root / layout.format(kind=kind, split=split) for kind in ("images", "labels")), labels)
    return write(root / "data.yaml", text)


@pytest.mark.parametrize(
    ("layout", "val", "text"),
    [
        (ULTRALYTICS, "val", "names:\n  2: 猫\n  0: cat\n  1: potted plant\ntrain: images/train\nval: [images/val]"),
        (ULTRALYTICS, "val", NAMES + "path: /content/datasets/pets\ntrain: images/train\nval: images/val\ntest:"),
        (ULTRALYTICS, "val", NAMES + "path: ../datasets/pets\ntrain: images/train\nval: images/val"),
        (ULTRALYTICS, "valid", NAMES + "train: C:\\me\\images\\train\nvalid: C:\\me\\images\\valid"),
        (ROBOFLOW, "valid", NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3"),
        (ROBOFLOW, "valid", NAMES),
        ("{split}", "val", NAMES + "train: train\nval: val"),
    ],
)
def test_layouts(tmp_path, layout, val, text):
    file = lay_out(tmp_path, layout, val, text)
    assert as_read(read_labels(tmp_path)) == as_read(read_labels(file, "validation")) == VAL
    assert [as_read(read_split(part)) for part in training_splits(tmp_path)] == [TRAIN, VAL]


def test_a_list_of_classes_and_no_splits(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "labels/classes.txt", "\r\n".join(CLASSES), "utf-8-sig")
    assert as_read(read_labels(tmp_path)) == TRAIN
    assert training_splits(tmp_path)[1] is None
    with pytest.raises(InputError, match="It has train"):
        read_labels(tmp_path, "test")


def test_lists_of_images(tmp_path):
    lay_out(tmp_path, text=NAMES + "train: images/train\nval: some.txt")
    write(tmp_path / "some.txt", "./images/val/p1-1.png\r\n\r\n/another/machine/images/val/p1-2.png\r\n")
    assert as_read(read_labels(tmp_path)) == {stem: VAL[stem] for stem in ("p1-1", "p1-2")}
    write(tmp_path / "some.txt", "images/val/p1-1.png\nimages/val/gone.png")
    with pytest.raises(InputError, match=r"some\.txt: line 2: there is no image"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "1 0.5 0.5 0.5 0.2",
        "\ufeff1\t0.5\t0.5\t0.5\t0.2\r\n\r\n",
        "1.0 0,5 0,5 0,5 0,2",
        "1,0.5,0.5,0.5,0.2",
        "1 0.5 0.5 0.5 0.2 0.93",
        "1 0.25 0.5 0.5 0.4 0.75 0.5 0.5 0.6",
        "1 0.25 0.4 0.75 0.45 0.3 0.6",
    ],
)
def test_ways_to_write_an_object(tmp_path, line):
    lay_out(tmp_path)
    write(tmp_path / "labels/val/p1-1.txt", line)
    assert as_read(read_labels(tmp_path))["p1-1"][1] == [("potted plant", [15, 36, 45, 54])]


def test_keypoints_are_no_polygon(tmp_path):
    lay_out(tmp_path, text=NAMES + "kpt_shape: [2, 2]")
    write(tmp_path / "labels/val/p1-1.txt", "0 0.5 0.5 0.5 0.2 0.1 0.1 0.9 0.9")
    assert as_read(read_labels(tmp_path))["p1-1"][1] == [("cat", [15, 36, 45, 54])]


def test_missing_files_are_background_and_stray_ones_are_named(tmp_path):
    lay_out(tmp_path)
    (tmp_path / "labels/val/p1-1.txt").rename(tmp_path / "labels/val/stray.txt")
    dataset = read_labels(tmp_path)
    assert as_read(dataset) == VAL | {"p1-1": ((60, 90), [])}
    assert "p1-1.png, have no label" in dataset.remarks[0]
    assert "are not used: labels/val/stray.txt" in dataset.remarks[1]
    assert "stray.txt, have no image" in read_labels(tmp_path / "data.yaml").remarks[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.5", "four numbers"),
        ("3 0.5 0.5 0.5 0.5", "its class '3'"),
        ("1 30 40 10 10", "fractions"),
        ("1 0.5 nan 0.5 0.5", "finite"),
        ("1 0.5 0.5 -0.5 0.5", "negative"),
    ],
)
def test_a_broken_line_is_named_and_costs_no_other(tmp_path, line, cause):
    lay_out(tmp_path)
    file = write(tmp_path / "labels/val/p1-1.txt", f"\n{line}\n0 0.5 0.5 0.5 0.2")
    with pytest.raises(InputError, match=f"{file}: line 2: .*{cause}"):
        read_labels(tmp_path)
    faults = []
    assert as_read(read_split(training_splits(tmp_path)[1], faults.append))["p1-1"][1] == [("cat", [15, 36, 45, 54])]
    assert len(faults) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: images/train\nnames: [cat\nval: x", r"line \d is not valid YAML"),
        ("train: images/train", "needs names"),
        (NAMES + "nc: 4", "nc is 4"),
        (NAMES + "#" * 10**6, "1 MB"),
        ("names: " + "[" * 5000, "nested|YAML"),
        ("names: !!python/object/apply:os.getcwd []", "needs names"),
    ],
    ids=range(6),
)
def test_a_broken_description(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"data\.yaml.*({cause})"):
        read_labels(lay_out(tmp_path, text=text))


def test_class_names_stay_text(tmp_path):
    assert read_labels(lay_out(tmp_path, text="names: [no, 1.10, 007]")).classes == ["no", "1.10", "007"]


@pytest.mark.parametrize(("split", "folder"), [("train", "train"), ("val", "valid")])
def test_a_real_export_is_read_as_supervision_reads_it(real_data, split, folder):
    root = real_data / "yolo"
    ours = {image.path: image for image in read_labels(root, split).images}
    theirs = supervision.DetectionDataset.from_yolo(
        *(str(root / name) for name in (f"{folder}/images", f"{folder}/labels", "data.yaml"))
    ).annotations
    assert ours.keys() == theirs.keys()
    for path, found in theirs.items():
        assert [note.category for note in ours[path].annotations] == found.class_id.tolist()
        assert [x for note in ours[path].annotations for x in note.box] == pytest.approx(found.xyxy.ravel(), abs=1)


def test_label_studios_export(tmp_path):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    write(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "cat"}], "info": {"year": 2024}}')
    assert as_read(read_labels(tmp_path)) == TRAIN


def test_training_images_never_pass_for_validation(tmp_path):
    lay_out(tmp_path, val="other")
    with pytest.raises(InputError, match=r"The val of .* leads to no images"):
        read_labels(tmp_path)
    assert as_read(read_labels(tmp_path, "train")) == TRAIN
    write(tmp_path / "data.yaml", NAMES + "train: images/train\nval: images/train")
    assert training_splits(tmp_path)[1] is None
