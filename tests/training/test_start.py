"""What a run starts from and what it saves, as seen by plain transformers."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from PIL import Image

import accel_detr
from accel_detr.bench.agreement import run_alike
from accel_detr.checkpoints.preprocessing import Normaliser
from accel_detr.detection.preparing import prepare
from tests.support import tiny
from tests.support.photos import photo, write_json
from tests.support.shapes import save_model, script_validation, write_dataset

ONE_EPOCH = {"epochs": 1, "batch_size": 2, "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), train=4, sizes=((96, 64), (64, 80)))


def plain(folder):
    model, report = transformers.AutoModelForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model, transformers.AutoImageProcessor.from_pretrained(folder)


def changed(name, first, second):
    def without_dtype(settings):  # which transformers writes into the backbone's config on loading
        return {key: value for key, value in settings.items() if "dtype" not in key}

    before, after = (json.loads((folder / name).read_text(), object_hook=without_dtype) for folder in (first, second))
    return {key for key in {*before, *after} if before.get(key) != after.get(key)}


@pytest.fixture
def picture(tmp_path):
    """Sharp, so that it shows how it was resized."""
    path = tmp_path / "picture.png"
    image = photo(384, 256)
    for left in range(0, 384, 7):
        image.paste((255, 255, 255), (left, 0, left + 1, 256))
    image.save(path)
    return path


@torch.no_grad()
def replayed(model, inputs):
    """A copy of the model, for later. The live one, with whatever it has cached, must agree with it now."""
    twin = accel_detr.optimize(copy.deepcopy(model))
    torch.testing.assert_close(model(**inputs).logits, twin(**inputs).logits)
    return twin


def validated(picture):
    """What validation feeds the model for this picture, and the model at that moment."""

    def observe(detector):
        canvas = prepare(picture, detector.preprocessing).canvas
        inputs = Normaliser(detector.preprocessing, canvas.device)(canvas[None], None, torch.float32)
        return inputs, replayed(detector.model, inputs)

    return observe


@torch.no_grad()
def assert_gives_what_was_validated(folder, picture, inputs, validated_model):
    model, processor = plain(folder)
    pixels = processor(Image.open(picture), return_tensors="pt").pixel_values
    assert pixels.shape == inputs["pixel_values"].shape
    assert (pixels - inputs["pixel_values"]).abs().mean() < 0.02
    expected, actual = run_alike(lambda: model(**inputs), lambda: validated_model(**inputs))
    for name in ("logits", "pred_boxes"):
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-3, atol=1e-3)


@tiny.cases(*tiny.TRAINABLE)
def test_every_family_starts_as_loaded_and_saves_what_it_validated(case, data, picture, tmp_path, monkeypatch):
    extras = {"num_denoising": 10} if case.startswith(("rt-", "d-")) else {}
    source = save_model(tmp_path / "m", case, ["shapes", "Blue"], False, auxiliary_loss=False, dropout=0.1, **extras)
    seen, out = script_validation(monkeypatch, 0.5, 0.4, observe=validated(picture)), tmp_path / "out"
    accel_detr.train(source, data, out, classes=["red", "blue", "shapes"], lr=1e-3, **ONE_EPOCH)

    loaded, (inputs, start) = plain(source)[0], seen[0]
    with torch.no_grad():
        expected, actual = run_alike(lambda: loaded(**inputs), lambda: start(**inputs))
    known = [2, 1, 3][: expected["logits"].shape[-1]]  # and the background, if there is one
    actual["logits"] = actual["logits"][..., known]
    for name in expected.keys() & {"logits", "pred_boxes", "query scores"}:
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-3, atol=1e-3)

    for folder, observed in zip((out, out / "last"), seen, strict=True):
        assert_gives_what_was_validated(folder, picture, *observed)
        assert changed("config.json", source, folder) == {"id2label", "label2id"}
        assert not changed("preprocessor_config.json", source, folder)


@pytest.mark.parametrize("flag", [False, True])
def test_training_has_auxiliary_losses_and_the_flag_stays(flag, data, tmp_path, monkeypatch):
    source, terms = save_model(tmp_path / "m", shallow=False, auxiliary_loss=flag), set()

    def watch(detector):
        detector.model.register_forward_hook(lambda _, inputs, outputs: terms.update(outputs.loss_dict or ()))

    script_validation(monkeypatch, 0.1, 0.2, observe=watch)
    accel_detr.train(source, data, tmp_path / "out", **ONE_EPOCH)
    assert {"loss_ce", "loss_ce_0", "loss_giou_0"} <= terms
    assert plain(tmp_path / "out")[0].config.auxiliary_loss == flag


@tiny.cases("rt-detr", "d-fine", "deimv2", "lw-detr", "rf-detr")
def test_the_saved_model_runs_at_the_size_that_was_asked_for(case, data, picture, tmp_path, monkeypatch):
    source = save_model(tmp_path / "m", case)
    if is_tied := not case.startswith(("lw-", "rf-")):
        config = json.loads((source / "config.json").read_text())
        write_json(source / "config.json", config | {"anchor_image_size": [64, 64]})
    seen = script_validation(monkeypatch, 0.1, 0.2, observe=validated(picture))
    size = 80 if case == "lw-detr" else 96  # its windows are 2 by 2, of patches 8 pixels wide
    with pytest.warns(UserWarning, match="anchor_image_size is dropped") if is_tied else nullcontext():
        accel_detr.train(source, data, tmp_path / "out", size=size, **ONE_EPOCH)
    assert seen[1][0]["pixel_values"].shape[2:] == (size, size)
    assert_gives_what_was_validated(tmp_path / "out", picture, *seen[1])


@pytest.mark.parametrize("size", [None, 128])
@tiny.cases("detr-native", "rt-detr")
def test_a_canvas_is_learnt_on_as_the_processor_would_have_it(case, size, data, picture, tmp_path, monkeypatch):
    source, batches, collate = save_model(tmp_path / "m", case), [], accel_detr.Collator.__call__
    sizes = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}, "do_pad": True}
    transformers.DetrImageProcessor(**sizes).save_pretrained(source)
    monkeypatch.setattr(accel_detr.Collator, "__call__", lambda *args: batches.append(collate(*args)) or batches[-1])
    accel_detr.train(source, data, tmp_path / "out", size=size, augment="none", **ONE_EPOCH)

    processor, document = plain(tmp_path / "out")[1], json.loads((data / "train/_annotations.coco.json").read_text())
    seen = [(b["pixel_values"][i], b["pixel_mask"][i], b["labels"]["boxes"][i]) for b in batches for i in range(2)]
    for index in range(4):
        notes = [note | {"area": 1} for note in document["annotations"] if note["image_id"] == index]
        image = Image.open(data / f"train/{index}.png")
        expected = processor(image, annotations={"image_id": 0, "annotations": notes}, return_tensors="pt")
        pixels, mask, boxes = min(seen, key=lambda sample: (sample[0] - expected.pixel_values[0]).abs().mean())
        assert (pixels.shape[1], (pixels - expected.pixel_values[0]).abs().max() < 0.04) == (size or 96, True)
        assert mask.equal(expected.pixel_mask[0].bool())
        torch.testing.assert_close(boxes[: len(notes)], expected.labels[0]["boxes"], atol=1e-3, rtol=0)


def test_a_size_that_transformers_cannot_run_is_saved_as_it_was_used(cli, data, picture, tmp_path):
    source = save_model(tmp_path / "m")
    transformers.DetrImageProcessor(size={"longest_edge": 96}).save_pretrained(source)
    assert (
        "saved as it is used here"
        in cli("train", "--model", source, "--data", data, "-o", tmp_path / "out", "--epochs", 1)[2]
    )
    assert plain(tmp_path / "out")[1](Image.open(picture), return_tensors="pt").pixel_values.shape[2:] == (64, 96)


@tiny.cases("detr-native", "rt-detr")
def test_a_checkpoint_in_half_precision_is_saved_as_it_was_validated(case, data, picture, tmp_path, monkeypatch):
    source = save_model(tmp_path / "m", case)
    plain(source)[0].bfloat16().save_pretrained(source)
    seen = script_validation(monkeypatch, 0.1, 0.2, observe=validated(picture))
    accel_detr.train(source, data, tmp_path / "out", **ONE_EPOCH)
    assert {parameter.dtype for parameter in plain(tmp_path / "out")[0].parameters()} == {torch.float32}
    assert_gives_what_was_validated(tmp_path / "out", picture, *seen[1])


@pytest.mark.parametrize(
    ("flags", "rate", "has_new_class"),
    [
        (["--classes", "blue"], 2e-5, False),
        (["--classes", "blue=navy"], 2e-5, False),
        (["--classes", "blue", "--lr", "1e-4"], 1e-4, False),
        (["--classes", "blue=paint", "red=paint"], 1e-4, True),
        ([], 1e-4, True),
    ],
)
def test_the_rate_is_gentle_where_every_class_is_known(cli, data, tmp_path, flags, rate, has_new_class):
    command = ["train", "--model", save_model(tmp_path / "m"), "--data", data, "-o", tmp_path / "out", "--epochs", 1]
    assert ("gentle rate of 2e-05" in cli(*command, *flags)[2]) == (rate == 2e-5)
    optimizer = torch.load(tmp_path / "out/checkpoints/checkpoint-1/optimizer.pt")
    assert optimizer["param_groups"][0]["initial_lr"] == rate
    assert max(group["initial_lr"] for group in optimizer["param_groups"]) == (1e-3 if has_new_class else rate)
    assert cli(*command, *flags, "--resume")[0] == 0  # where the checkpoint knows every class in any case
    assert f"begun with lr {rate}, not 0.001" in cli(*command, *flags, "--resume", "--lr", 1e-3)[2]
