"""Microsoft's two checkpoints, on a page that is drawn here."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from torchvision.ops import box_iou

import accel_detr
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.bench.photos import pair_up
from tests.support.dense import needs_dense_kernels

TABLE, ROWS, COLUMNS = (80, 260, 560, 440), 6, 4


def page():
    image = Image.new("RGB", (640, 800), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(13)
    for top in [*range(60, 210, 20), *range(500, 740, 20)]:
        draw.text(
            (60, top),
            "The yield of each field was weighed in autumn, and again after it had dried in the barn.",
            "black",
            font,
        )
    left, top, right, bottom = TABLE
    width, height = (right - left) // COLUMNS, (bottom - top) // ROWS
    for row, column in np.ndindex(ROWS, COLUMNS):
        text = f"{17.3 * row + 41.9 * column:.1f}" if row else ["Field", "Wheat", "Barley", "Oats"][column]
        draw.text((left + column * width + 30, top + row * height + 8), text, "black", font)
    for y in (top, top + height, bottom):
        draw.line((left, y, right, y), "black")
    return image


@torch.no_grad()
def detect_as_stock_does(name, image):
    stock = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    inputs = processor(image, return_tensors="pt")
    expected = stock(**inputs)
    with OperatorCounts() as operators:
        actual = accel_detr.optimize(stock)(**inputs)
    assert operators.dense_kernel_calls or not stock._runtime.backend.has_dense_kernels()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=1e-3)
    torch.testing.assert_close(actual.pred_boxes, expected.pred_boxes, rtol=0, atol=1e-4)

    (found,) = processor.post_process_object_detection(expected, 0.8, [image.size[::-1]])
    result = accel_detr.Detector.from_pretrained(name, threshold=0.8, clip=False)(image)
    gaps, nearest = (
        torch.cdist(torch.from_numpy(result.boxes), found["boxes"], p=torch.inf)
        .add(1e3 * (torch.from_numpy(result.label_ids)[:, None] != found["labels"]))
        .min(1)
    )
    assert len(result) == len(found["scores"])
    assert gaps.max() < 0.5  # pixels
    assert result.scores == pytest.approx(found["scores"][nearest].numpy(), abs=0.01)
    return result


@pytest.mark.pretrained
def test_the_detection_model_finds_the_table():
    result = detect_as_stock_does("microsoft/table-transformer-detection", page())
    assert result.labels == ["table"]
    assert box_iou(torch.from_numpy(result.boxes), torch.tensor([TABLE])) > 0.7


@pytest.mark.pretrained
def test_the_structure_model_finds_its_rows_and_columns():
    crop = page().crop(tuple(np.add(TABLE, (-30, -30, 30, 30))))
    labels = detect_as_stock_does("microsoft/table-transformer-structure-recognition", crop).labels
    assert [labels.count(f"table {part}") for part in ("row", "column", "column header")] == [ROWS, COLUMNS, 1]


@needs_dense_kernels
@pytest.mark.pretrained
@pytest.mark.parametrize("task", ["detection", "structure-recognition"])
def test_int8_finds_the_same_boxes(task):
    image = page() if task == "detection" else page().crop(tuple(np.add(TABLE, (-30, -30, 30, 30))))
    expected, actual = (
        accel_detr.Detector.from_pretrained(f"microsoft/table-transformer-{task}", precision=name, threshold=0.8)(image)
        for name in ("fp32", "int8")
    )
    pairs = pair_up(expected, actual)
    assert len(expected) == len(actual) == len(pairs) > 0
    assert 0.95 < pairs[:, 0].min() < 1
