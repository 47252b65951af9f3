"""What a `Detector` finds in one image."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from accel_detr.data.drawing import Detection, draw_detections
from accel_detr.data.images import Source, load_image
from accel_detr.errors import AccelDetrError, InputError


@dataclass(eq=False)
class Detections:
    """The most confident first. Iterating gives (label, label_id, score, box) tuples."""

    #: The path or URL. None for an image that was given in memory.
    image: str | None
    width: int = 0
    height: int = 0
    #: [N,4]: left, top, right and bottom, in pixels of the upright original.
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    label_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: list[str] = field(default_factory=list)
    #: Milliseconds in "decode", "resize", "model" and "postprocess". A batch's time is shared among its images.
    timings: dict[str, float] = field(default_factory=dict)
    #: Why the image could not be used, with `errors="record"`.
    error: str | None = None
    source: Source | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Detection:
        return Detection(
            self.labels[index], int(self.label_ids[index]), float(self.scores[index]), self.boxes[index].tolist()
        )

    def __iter__(self) -> Iterator[Detection]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        lines = (f"  {label} {score:.3f} {[round(x, 1) for x in box]}" for label, _, score, box in self)
        summary = self.error or f"{self.width}x{self.height}, {len(self)} found"
        return "\n".join([f"Detections({self.image or 'image'}: {summary})", *lines])

    def to_dict(self) -> dict[str, Any]:
        if self.error:
            return {"image": self.image, "error": self.error}
        detections = [
            {"label": label, "label_id": label_id, "score": round(score, 5), "box": [round(x, 2) for x in box]}
            for label, label_id, score, box in self
        ]
        return {"image": self.image, "width": self.width, "height": self.height, "detections": detections}

    def to_json(self) -> str:
        """One line, as `accel-detr detect` writes it."""
        line = json.dumps(self.to_dict(), ensure_ascii=False)
        # Some readers end a line at these, and a file name that is not valid text has no UTF-8 form.
        line = line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
        return line.encode(errors="backslashreplace").decode()

    def to_coco(self, image_id: int | str) -> list[dict[str, Any]]:
        """Entries of a COCO results file. `category_id` is the model's label id."""
        return coco_results(self.to_dict(), image_id)

    def to_supervision(self) -> Any:
        try:
            import supervision
        except ImportError:
            raise AccelDetrError("to_supervision needs that package: pip install supervision") from None
        names = {"class_name": np.array(self.labels, dtype=str)}
        return supervision.Detections(self.boxes, confidence=self.scores, class_id=self.label_ids, data=names)

    def draw(self) -> Image.Image:
        """The upright picture with its boxes. A file is read again."""
        if self.error or self.source is None:
            raise AccelDetrError(f"There is no picture to draw on. {self.error or ''}".strip())
        picture = load_image(self.source)
        if self.width and picture.size != (self.width, self.height):
            raise InputError(f"{self.image} has changed since its boxes were found. Run the detector on it again.")
        return draw_detections(picture, self)


def coco_results(record: dict[str, Any], image_id: int | str) -> list[dict[str, Any]]:
    results = []
    for found in record.get("detections", []):
        left, top, right, bottom = found["box"]
        box = [left, top, round(right - left, 2), round(bottom - top, 2)]
        results.append({"image_id": image_id, "category_id": found["label_id"], "bbox": box, "score": found["score"]})
    return results
