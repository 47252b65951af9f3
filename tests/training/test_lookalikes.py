from accel_detr import Detector
from accel_detr.labels.dataset import Annotation, LabelledImage, LabelledSet
from accel_detr.training.class_init import find_lookalikes
from tests.support.photos import save_photos


def test_a_new_class_gets_the_class_that_the_model_sees_in_its_boxes(checkpoint, tmp_path):
    detector, (path,) = Detector.from_pretrained(checkpoint), save_photos(tmp_path, 1)
    seen = detector(path, threshold=0.1)[0]
    notes = [
        Annotation("", category, tuple(box), 1, False)
        for category, box in enumerate([seen.box, (0, 0, 1, 1), seen.box])
    ]
    dataset = LabelledSet(["seen", "unseen", "known"], [LabelledImage(str(path), (96, 64), notes)], [])
    assert find_lookalikes(detector, dataset, [0, 1]) == {0: seen.label_id}
