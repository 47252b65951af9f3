import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

import accel_detr
from accel_detr import Detections, Detector
from accel_detr.errors import AccelDetrError
from tests.support.photos import photo, records, save_photos


@pytest.fixture
def result():
    boxes = np.array([[10, 20, 40, 30], [0.5, 0.5, 95.2, 63.5], [50, 5, 50, 9]], np.float32)
    scores = np.array([0.95, 0.92, 0.6], np.float32)
    return Detections(None, 96, 64, boxes, scores, np.array([3, 1, 3]), ["a", "b", "a"], source=photo())


def test_slices_masks_and_lists_give_results(result):
    for index in (slice(2), result.scores > 0.9, [0, 1], [True, True, False], torch.tensor([0, 1])):
        part = result[index]
        assert (list(part), part.draw().size) == (list(result)[:2], (96, 64))
    assert result[np.int64(-1)] == result[2] == ("a", 3, pytest.approx(0.6), [50, 5, 50, 9])
    assert len(result[[]]) == len(result[result.scores > 1].xywhn) == 0


@pytest.mark.parametrize("name", ["xyxy", "xywh", "cxcywh"])
def test_boxes_in_other_forms(result, name):
    expected = box_convert(torch.from_numpy(result.boxes), "xyxy", name).numpy()
    np.testing.assert_allclose(getattr(result, name), expected)
    np.testing.assert_allclose(getattr(result, f"{name}n") * [96, 64, 96, 64], expected, rtol=1e-6)


def test_crops(result):
    assert [crop.size for crop in result.crops()] == [(30, 10), (96, 64), (1, 4)]
    assert result.crops(12)[0].tobytes() == photo().crop((0, 8, 52, 42)).tobytes()


def test_saved_crops_lie_in_a_folder_for_their_class(cli, checkpoint, tmp_path):
    photo(400, 300).save(path := tmp_path / "a.png")
    flags = ["detect", path, "--model", checkpoint, "--threshold", 0, "--save-crops", tmp_path / "crops"]
    assert cli(*flags, "-o", tmp_path / "out.jsonl")[0] == 0
    found = Detections.from_dict(*records(tmp_path / "out.jsonl"))
    for number, (label, crop) in enumerate(zip(found.labels, found.crops(), strict=True)):
        folder = {"=SUM(A1)": "_SUM(A1)", "potted plant": "potted_plant"}.get(label, label)
        assert Image.open(tmp_path / f"crops/{folder}/a.png.{number}.png").tobytes() == crop.tobytes()
    assert len(found)
    assert "crops is not empty" in cli(*flags)[2]


def test_in_a_notebook(result):
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (96, 64)
    failed = Detections("b.png", error="broken")
    assert failed._repr_jpeg_() is None
    table = accel_detr.to_table([result, result[:0], failed])
    assert table["label"].dropna().tolist() == ["a", "b", "a"]
    assert (len(table), table["right"][0], table["error"][4]) == (5, 40, "broken")


def test_a_folder_a_glob_and_a_size_for_one_call(checkpoint, tmp_path):
    paths = save_photos(tmp_path / "photos", 3)
    detector = Detector.from_pretrained(checkpoint, threshold=0, device="cpu")
    usual = [result.to_dict() for result in detector(paths)]
    larger = Detector.from_pretrained(checkpoint, threshold=0, size=96)(paths[0]).to_dict()
    assert detector(paths[0], size=96).to_dict() == larger != usual[0]
    for source in (Path(tmp_path), f"{tmp_path}/photos/", f"{tmp_path}/*/*.png"):
        assert [result.to_dict() for result in detector(source)] == usual


@pytest.mark.parametrize(("device", "cause"), [("gpu", "device must be"), ("cuda:1", "cuda"), (0, "cuda")])
def test_a_device_that_is_not_there(checkpoint, device, cause):
    with pytest.raises(AccelDetrError, match=cause):
        Detector.from_pretrained(checkpoint, device=device)
