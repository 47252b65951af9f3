"""Gives the objects in a video ids, with the ByteTrack of Roboflow's `trackers`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from accel_detr.detection.results import Detections
from accel_detr.errors import AccelDetrError, one_line

#: ByteTrack holds on to a track through boxes as doubtful as this.
LOWEST_SCORE = 0.1
#: Two boxes with a higher IoU are one object. Fed both, ByteTrack would start a second track that then takes it over.
_SAME_OBJECT = 0.7


def byte_track() -> Any:
    try:
        from trackers import ByteTrackTracker
    except ImportError as error:
        raise AccelDetrError(
            f"Tracking needs the trackers package ({one_line(error)}): pip install 'accel-detr[track]'. "
            "Its OpenCV needs libGL, which servers may lack: apt install libgl1 libglib2.0-0"
        ) from None
    return ByteTrackTracker


class Tracker:
    """For one video. Classes play no part, so an object keeps its id when the model wavers between two."""

    def __init__(self, threshold: float, stride: int = 1, first_id: int = 1) -> None:
        confident = min(max(threshold, 0.25), 0.6)
        self._tracker = byte_track()(
            lost_track_buffer=max(5, 30 // stride),
            track_activation_threshold=confident,
            high_conf_det_threshold=confident,
        )
        self._threshold, self._next_id = threshold, first_id
        #: Ours count only the tracks that get above the threshold.
        self._ids: dict[int, int] = {}

    def __call__(self, result: Detections) -> Detections:
        """Takes the boxes down to `LOWEST_SCORE`, and keeps those above the threshold."""
        if result.error:
            return result
        places = _one_box_for_each_object(result)
        fed = result[places].to_supervision()
        fed.data["place"] = places
        tracked, ids = self._tracker.update(fed), np.full(len(result), -1)
        for place, track in sorted(zip(tracked.data.get("place", []), tracked.tracker_id.tolist(), strict=True)):
            if track >= 0 and result.scores[place] >= self._threshold:
                if track not in self._ids:
                    self._ids[track], self._next_id = self._next_id, self._next_id + 1
                ids[place] = self._ids[track]
        alive = {track.tracker_id for track in self._tracker.tracks}
        self._ids = {track: own for track, own in self._ids.items() if track in alive}
        return replace(result, track_ids=ids)[result.scores >= self._threshold]


def _one_box_for_each_object(result: Detections) -> np.ndarray:
    from torchvision.ops import nms

    places = np.flatnonzero((result.scores >= LOWEST_SCORE) & (result.xywh[:, 2:] > 0).all(1))
    boxes, scores = (torch.from_numpy(part[places]).float() for part in (result.boxes, result.scores))
    return places[nms(boxes, scores, _SAME_OBJECT).numpy()]
