import pytest

from accel_detr.errors import InputError
from accel_detr.labels.formats import read_labels, training_splits
from tests.support.labels import as_read, random_labels, voc_document, voc_object, write, write_voc
from tests.support.splits import read_split

TRAIN, VAL = random_labels(0), random_labels(1)
CAT = voc_object("cat", [1, 2, 30, 40])


def with_file(root, text, encoding="utf-8"):
    """The objects that are read if this is the XML of an image of 60x90."""
    write_voc(root, root, TRAIN)
    write(root / "p0-1.xml", text, encoding)
    return next(image for image in read_labels(root).images if "p0-1" in image.path).annotations


@pytest.mark.parametrize("home", [".", "VOCdevkit/VOC2012"])
@pytest.mark.parametrize("train", ["train", "trainval"])
def test_image_sets(tmp_path, home, train):
    write_voc(tmp_path / home / "JPEGImages", tmp_path / home / "Annotations", TRAIN | VAL)
    write(tmp_path / home / f"ImageSets/Main/{train}.txt", "\n".join(TRAIN if train == "train" else TRAIN | VAL))
    write(tmp_path / home / "ImageSets/Main/val.txt", "".join(f"{stem}.png\r\n\r\n" for stem in VAL), "utf-8-sig")
    assert [as_read(read_split(part)) for part in training_splits(tmp_path)] == [TRAIN, VAL]


@pytest.mark.parametrize(("images", "labels"), [(".", "."), ("images", "annotations"), ("JPEGImages", "Annotations")])
@pytest.mark.parametrize("has_splits", [False, True])
def test_without_image_sets(tmp_path, images, labels, has_splits):
    for split, content in {"train": TRAIN, "valid": VAL}.items() if has_splits else [(".", VAL)]:
        write_voc(tmp_path / split / images, tmp_path / split / labels, content)
    write(tmp_path / "classes.txt", "cat")
    assert as_read(read_labels(tmp_path)) == VAL


@pytest.mark.parametrize(
    "text",
    [
        voc_document("p0-2.png", (60, 90), [CAT]),
        voc_document("C:\\old\\IMG_1.JPG", (0, 0), [CAT]),
        voc_document("", (120, 180), [voc_object("cat", [2, 4, 60, 80])]),
        voc_document("", (60, 90), [voc_object(" cat\n", ["1.0", "2,0", " 30 ", "4e1"])]),
        voc_document(
            "", (60, 90), [voc_object("cat", [1, 2, 30, 40], CAT.replace("object", "part").replace("30", "9"))]
        ),
        '\ufeff\n<?xml version="1.0"?>\r\n' + voc_document("", (60, 90), [CAT]).replace("bndbox", "BndBox"),
    ],
    ids=["another's name", "no size", "another size", "decimals", "a part", "Windows"],
)
def test_files_as_tools_leave_them(tmp_path, text):
    assert [note.box for note in with_file(tmp_path, text)] == [pytest.approx((1, 2, 30, 40))]


def test_a_difficult_object_does_not_count(tmp_path):
    objects = [
        voc_object("cat", [left, 2, 30, 40], f"<difficult>{flag}</difficult>")
        for left, flag in enumerate(("1", "0", "Unspecified"))
    ]
    assert [note.counts for note in with_file(tmp_path, voc_document("", (0, 0), objects))] == [False, True, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (voc_document("", (0, 0), [CAT, CAT.replace("<xmax>30</xmax>", "")]), "line 4: its object has no bndbox/xmax"),
        (voc_document("", (0, 0), [voc_object("cat", [30, 2, 1, 40])]), "line 3: its xmax"),
        (voc_document("", (0, 0), [voc_object("", [1, 2, 3, 4])]), "line 3: its object has no name"),
        (voc_document("", (0, 0), [voc_object("R&D", [1, 2, 3, 4])]), "not valid XML .*line 3"),
        (voc_document("", (90, 10), [CAT]), "stated to be 90x10"),
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + voc_document("", (0, 0), [CAT.replace("cat", "&x;")]), "entities"),
        ("<annotations></annotations>", "begins with <annotations>"),
        (" " * (16 * 10**6 + 1), "16 MB"),
    ],
    ids=range(8),
)
def test_a_fault_names_its_file_and_line(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"p0-1\.xml.*{cause}"):
        with_file(tmp_path, text)


def test_every_box_of_a_real_set_is_read(real_data):
    root = real_data / "voc"
    for split in ("train", "val"):
        stems = (root / f"ImageSets/Main/{split}.txt").read_text().split()
        counts = {stem: (root / f"Annotations/{stem}.xml").read_text().count("<object>") for stem in stems}
        assert {stem: len(objects) for stem, (_, objects) in as_read(read_labels(root, split)).items()} == counts
