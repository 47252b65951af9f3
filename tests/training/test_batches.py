"""From files to the tensors of a step."""

import json
from collections import Counter

import pytest
import torch
import transformers
from PIL import Image

import accel_detr
from accel_detr.checkpoints.loading import load_model, load_processor
from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.labels.coco import read_coco
from accel_detr.reference.boxes import corners
from accel_detr.training.dataset import TrainingImages
from accel_detr.training.sampler import Draw, StepSampler
from tests.support import lazy as lazy_device
from tests.support.photos import SMALL, photo
from tests.support.shapes import write_split
from tests.support.tiny import cases, stock_model

SIZES = ((96, 64), (50, 80), (120, 60), (64, 64), (70, 200))

pytestmark = pytest.mark.filterwarnings("ignore:.*sizes are rounded to that")


def parts(folder, case="detr", count=20, step_size=2, augment="full", cropped_epochs=3, **options):
    write_split(folder, count, sizes=SIZES, **options)
    dataset, model = read_coco(folder / "_annotations.coco.json"), stock_model(case, shallow=True)
    for image in dataset.images:
        image.annotations = [note._replace(category=note.category - 1) for note in image.annotations]
    settings = Preprocessing.of(transformers.DetrImageProcessor(size=SMALL, do_normalize=False), model.config)
    schedule = StepSampler(dataset, settings.sizing, step_size, seed=0, cropped_epochs=cropped_epochs)
    collator = accel_detr.Collator(model, buckets=schedule.label_buckets)
    loader = torch.utils.data.DataLoader(
        TrainingImages(dataset, settings, augment), step_size, sampler=schedule, collate_fn=collator
    )
    return model, schedule, loader


@cases("detr", "rt-detr")
@pytest.mark.parametrize("augment", ["full", "none"])
def test_boxes_stay_on_their_objects(tmp_path, case, augment):
    _, schedule, loader = parts(tmp_path, case, augment=augment, boxes=(1, 1, 0))
    checked = 0
    for schedule.epoch in range(3):
        for batch in loader:
            for index, count in enumerate(batch["labels"]["counts"].tolist()):
                pixels = batch["pixel_values"][index]
                mask = batch["pixel_mask"][index] if case == "detr" else torch.ones_like(pixels[0], dtype=torch.bool)
                assert not pixels[:, ~mask].any()
                if count:
                    sign = 1 - 2 * batch["labels"]["class_labels"][index, 0]  # red or blue
                    rows, columns = (sign * (pixels[0] - pixels[2]) > 0.3).nonzero().T
                    found = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                    size = torch.stack([mask[0].sum(), mask[:, 0].sum()] * 2)
                    assert (corners(batch["labels"]["boxes"][index, 0]) * size - found).abs().max() < 2.5
                    checked += 1
    assert checked > 30


def test_an_epoch_draws_every_image_and_depends_on_its_number_alone(tmp_path):
    _, schedule, loader = parts(tmp_path, count=19, step_size=4)
    first, pixels = list(schedule), next(iter(loader))["pixel_values"]
    assert sorted(Counter(draw.image for draw in first).values()) == [1] * 18 + [2]
    assert all(len({draw.canvas for draw in first[start : start + 4]}) == 1 for start in range(0, 20, 4))
    torch.manual_seed(5)
    assert next(iter(loader))["pixel_values"].equal(pixels)
    schedule.epoch = 1
    assert [draw.image for draw in schedule] != [draw.image for draw in first]


def test_later_epochs_see_whole_images_at_their_full_size(tmp_path):
    _, schedule, loader = parts(tmp_path, cropped_epochs=1, boxes=(1,))

    def sizes(samples):
        batch = [samples[draw] for draw in schedule]
        return [(sample["pixel_values"].shape, sample["labels"]["boxes"][:, 2:].tolist()) for sample in batch]

    unaugmented = parts(tmp_path, augment="none", boxes=(1,))[2].dataset
    assert sizes(loader.dataset) != sizes(unaugmented)
    schedule.epoch = 1
    for (shape, boxes), (whole_shape, whole_boxes) in zip(sizes(loader.dataset), sizes(unaugmented), strict=True):
        assert (shape, boxes[0]) == (whole_shape, pytest.approx(whole_boxes[0], abs=1e-6))


@pytest.mark.exhaustive
def test_an_epoch_compiles_as_many_graphs_as_it_has_shapes(tmp_path):
    lazy, metrics = lazy_device.start()
    model, schedule, loader = parts(tmp_path, boxes=(*range(9), 1, 2, 3, 11, 0, 1, 2, 3, 4, 11))
    accel_detr.optimize(model.to("lazy")).train()
    lazy.mark_step()
    seen, expected = set(), len(schedule.canvases) * len(schedule.label_buckets)
    for schedule.epoch in range(2):
        for batch in loader:
            shape = (batch["pixel_values"].shape, batch["labels"]["boxes"].shape)
            metrics.reset()
            with lazy_device.WorkingSplits():
                model(**batch).loss.backward()
            lazy.mark_step()
            model.zero_grad()
            assert shape not in seen or not metrics.counter_value("UncachedCompile")
            assert seen or metrics.counter_value("UncachedCompile")
            seen.add(shape)
    assert 2 < len(seen) <= expected == 4


@pytest.mark.pretrained
@torch.no_grad()
@pytest.mark.exhaustive
def test_padding_beside_a_portrait_image_leaves_the_cats_loss_alone(real_data):
    stock, processor = load_model("facebook/detr-resnet-50"), load_processor("facebook/detr-resnet-50")
    notes = json.loads((real_data / "cats/instances.json").read_text())["annotations"]
    images = [Image.open(real_data / "cats/000000039769.png"), photo(480, 640)]
    annotations = [{"image_id": 0, "annotations": notes}, {"image_id": 1, "annotations": []}]
    singly = [
        processor(image, annotations=entry, return_tensors="pt")
        for image, entry in zip(images, annotations, strict=True)
    ]

    dataset = read_coco(real_data / "cats/instances.json")
    ours = TrainingImages(dataset, Preprocessing.of(processor, stock.config), "none")[
        Draw(0, (1066, 1066), 0, cropped=False)
    ]
    ours["labels"]["class_labels"] = singly[0]["labels"][0]["class_labels"]
    together = processor(images, annotations=annotations, return_tensors="pt")
    model = accel_detr.optimize(stock)

    def loss(batch, labels):
        return model(batch["pixel_values"][:1], batch["pixel_mask"][:1], labels=labels).loss.item()

    for batch in (accel_detr.Collator(model, multiple=1)(singly), accel_detr.Collator(model)([ours])):
        assert batch["pixel_values"].shape[2:] == (1066, 1066)
        assert loss(batch, {name: tensor[:1] for name, tensor in batch["labels"].items()}) == pytest.approx(
            0.362, abs=2e-3
        )
    assert loss(together, together["labels"][:1]) == pytest.approx(2.356, abs=0.01)


def test_the_collator_refuses_what_it_cannot_keep_right():
    labels = {"class_labels": [], "boxes": []}
    samples = [{"pixel_values": torch.zeros(3, 64, width), "labels": labels} for width in (64, 96)]
    assert accel_detr.Collator(stock_model())(samples)["pixel_values"].shape == (2, 3, 128, 128)
    with pytest.raises(ValueError, match="cannot ignore padding"):
        accel_detr.Collator(stock_model("rt-detr"))(samples)
    with pytest.raises(ValueError, match="do_pad=False"):
        accel_detr.Collator(stock_model())([samples[0] | {"pixel_mask": torch.eye(64)}])
