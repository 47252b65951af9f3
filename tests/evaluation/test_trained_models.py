"""Small trained detectors keep their AP in each precision, and in an exported file."""

import warnings
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import accel_detr
from accel_detr import Detector
from accel_detr.bench.evidence import OperatorCounts
from accel_detr.evaluation.coco_metrics import Tally
from accel_detr.labels.formats import read_labels
from accel_detr.media.images import load_image
from tests.support import tiny

pytestmark = pytest.mark.skipif(not tiny.V5, reason="they were saved by transformers 5")
MODELS = pytest.mark.parametrize("name", ["d-fine-cells", "rf-detr-cells"], scope="module")


@pytest.fixture(scope="module")
def cells(real_data):
    dataset = read_labels(real_data / "voc")
    return replace(dataset, images=dataset.images[::4])


@pytest.fixture(scope="module")
def reference_ap(name, real_data, cells):
    detector = Detector.from_pretrained(real_data / "models" / name, backend="reference")
    ap = accel_detr.evaluate(detector, cells, progress=False).metrics["AP"]
    assert ap > 0.4
    return ap


@MODELS
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.001), ("int8", 0.03), ("bf16", 0.03), ("fp16", 0.01)])
def test_each_precision(name, real_data, cells, reference_ap, precision, tolerance):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", accel_detr.Notice)
        detector = Detector.from_pretrained(real_data / "models" / name, backend="cpu", precision=precision)
    if accel_detr.explain(detector.model).precision != precision:
        pytest.skip(f"this CPU has no {precision}")
    with OperatorCounts() as operators:
        detector(cells.images[0].path)
    assert precision == "fp16" or operators.dense_kernel_calls
    assert precision != "int8" or operators.products_in("int8")
    ap = accel_detr.evaluate(detector, cells, progress=False).metrics["AP"]
    assert ap == pytest.approx(reference_ap, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rf-detr-cells", pytest.param("d-fine-cells", marks=pytest.mark.exhaustive)], scope="module"
)
def test_an_exported_file(name, real_data, cells, reference_ap, tmp_path):
    detector = Detector.from_pretrained(real_data / "models" / name)
    session = onnxruntime.InferenceSession(accel_detr.export(detector, tmp_path / "m.onnx", end_to_end=True).path)
    classes = np.array([cells.classes.index(label) for _, label in sorted(detector.names().items())])
    found = []
    for image in cells.images:
        boxes, scores, labels = session.run(None, {"images": np.asarray(load_image(image.path))[None]})
        found.append(np.column_stack([boxes[0], scores[0], classes[labels[0]]]))
    assert Tally.of(cells, found).metrics()[0]["AP"] == pytest.approx(reference_ap, abs=0.01)
