import numpy as np
import pytest

from accel_detr import Detections, Detector
from accel_detr.detection.tracking import Tracker
from accel_detr.detection.videos import Position, VideoOptions, follow
from tests.support.videos import write_video


def moving(frame, scores, labels=("car", "car")):
    boxes = np.array([[10, 10, 50, 50], [200, 100, 260, 140]], np.float32) + 3 * frame
    return Detections(None, 640, 480, boxes, np.array(scores, np.float32), np.zeros(2, int), list(labels))


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.9])
def test_an_object_keeps_its_id_through_a_long_time_of_doubt(tmp_path, threshold):
    """Longer than a lost track is kept, and over which the object moves by many times its size."""

    def detect(frames, lowest):
        for frame, _ in enumerate(frames):
            result = moving(frame, [0.95, 0.2 if 5 <= frame < 55 else 0.95])
            yield result[result.scores >= lowest]

    video = str(write_video(tmp_path / "a.mp4", 60))
    ids = [
        result.track_ids.tolist() for result in follow(video, detect, threshold, VideoOptions(track=True), Position())
    ]
    assert ids[2:] == [[1, 2]] * 3 + [[1]] * 50 + [[1, 2]] * 5


def test_frames_without_boxes_and_ids_that_were_taken():
    tracker = Tracker(0.5, first_id=8)
    results = [tracker(moving(frame, [0.9, 0.9])[: 0 if frame in (0, 4) else 2]) for frame in range(7)]
    assert [result.track_ids.tolist() for result in results[3:]] == [[8, 9], [], [8, 9], [8, 9]]
    assert results[-1].to_supervision().tracker_id.tolist() == [8, 9]


def test_a_second_box_on_an_object_does_not_take_its_track_over():
    tracker, ids = Tracker(0.5), []
    for frame in range(9):
        boxes = np.array([[10, 10, 110, 110], [14, 14, 114, 114]], np.float32)
        shown = [0] if frame < 3 else [0, 1] if frame < 6 else [1]
        result = Detections(None, 640, 480, boxes, np.array([0.9, 0.8], np.float32), np.arange(2), ["car", "truck"])
        ids.append(tracker(result[shown]).track_ids.tolist())
    assert ids[2:] == [[1]] + [[1, -1]] * 3 + [[1]] * 3


@pytest.mark.pretrained
def test_real_bottles_keep_their_ids(real_data):
    detector = Detector.from_pretrained("facebook/detr-resnet-50", size=224, classes="bottle", threshold=0.8)
    results = list(detector(next((real_data / "video").glob("bottle*")), stride=4, duration=1, track=True))
    from_the_left = {tuple(result.track_ids[result.boxes[:, 0].argsort()]) for result in results[2:]}
    assert [sorted(ids) for ids in from_the_left] == [[1, 2, 3]]
