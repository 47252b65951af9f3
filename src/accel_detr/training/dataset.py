"""Reads, augments and resizes one training image."""

from typing import Any

import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2

from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.labels.dataset import LabelledSet
from accel_detr.media.images import Size
from accel_detr.media.resizing import resize
from accel_detr.training.sampler import Draw

_SMALLEST_SCALE = 0.6


class TrainingImages(Dataset[dict[str, Any]]):
    def __init__(self, dataset: LabelledSet, settings: Preprocessing, augment: str) -> None:
        self._images, self._settings = dataset.images, settings
        self._crop = v2.RandomApply([v2.RandomIoUCrop(min_scale=0.5), v2.SanitizeBoundingBoxes()])
        steps = [
            v2.RandomHorizontalFlip(0.5 if augment == "full" else 0.0),
            v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3),  # no hue: colour often tells classes apart
        ]
        self._augment = None if augment == "none" else v2.Compose(steps)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:  # type: ignore[override]
        labelled, settings = self._images[draw.image], self._settings
        image, original, _ = settings.read(labelled.path)
        boxes = torch.tensor([note.box for note in labelled.annotations], dtype=torch.float32).view(-1, 4)
        boxes *= torch.tensor(image.size * 2) / torch.tensor(original * 2)
        classes, scale = torch.tensor([note.category for note in labelled.annotations], dtype=torch.long), 1.0
        if self._augment:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(draw.seed)
                boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
                target = {"boxes": boxes, "labels": classes}
                if draw.cropped:
                    image, target = self._crop(image, target)
                image, target = self._augment(image, target)
                boxes, classes = target["boxes"].as_subclass(torch.Tensor), target["labels"]
                if draw.cropped:
                    scale = torch.empty(()).uniform_(_SMALLEST_SCALE, 2 - _SMALLEST_SCALE).clamp(max=1).item()

        pixels = resize(image, self._size_on(draw.canvas, image.size, scale), settings.resample, settings.antialias)
        pixels = torch.addcmul(torch.tensor(settings.offset), pixels.float(), torch.tensor(settings.gain))
        boxes, frame = boxes / torch.tensor(image.size * 2), settings.sizing.frame
        if frame:
            boxes *= torch.tensor([pixels.shape[1], pixels.shape[0]] * 2) / torch.tensor(frame * 2)
        labels = {"class_labels": classes, "boxes": box_convert(boxes, "xyxy", "cxcywh")}
        return {
            "pixel_values": pixels.permute(2, 0, 1),
            "labels": labels,
            "canvas": draw.canvas,
            "is_framed": bool(frame),
        }

    def _size_on(self, canvas: Size, size: Size, scale: float) -> Size:
        if not (self._settings.sizing.pads or self._settings.sizing.frame):
            return canvas
        width, height = self._settings.sizing.resized(size)
        scale = min(scale, canvas[0] / width, canvas[1] / height)
        return max(1, round(width * scale)), max(1, round(height * scale))
