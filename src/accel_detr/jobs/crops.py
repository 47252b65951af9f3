"""Saves each object as a picture of its own, in a folder for its class."""

import io
import os
import re
from pathlib import Path

from accel_detr.detection.results import Detections
from accel_detr.errors import InputError
from accel_detr.jobs.files import replacing, writing
from accel_detr.jobs.pictures import PictureFolder, frame_name


class CropFolder:
    def __init__(self, folder: Path, root: str, margin: int) -> None:
        self._folder, self._margin = folder, margin
        self._mirror = PictureFolder(Path(), [], root)

    def check_free(self) -> None:
        with writing(self._folder):
            if self._folder.exists() and any(not name.startswith(".") for name in os.listdir(self._folder)):
                raise InputError(f"{self._folder} is not empty. Choose another folder for crops, or pass --overwrite.")

    def save(self, result: Detections) -> Detections:
        try:
            crops = result.crops(self._margin) if len(result) else []
        except InputError as error:  # it has gone since it was first read
            return Detections(result.image, error=str(error))
        stem = self._mirror.stem_for(frame_name(result.image or "", result.frame))
        for number, (label, crop) in enumerate(zip(result.labels, crops, strict=True)):
            crop.save(encoded := io.BytesIO(), "PNG", compress_level=1)  # lossless, since text is often read from them
            with replacing(self._folder / safe_name(label) / f"{stem}.{number}.png") as scratch:
                scratch.write_bytes(encoded.getbuffer())
        return result


def safe_name(text: str) -> str:
    """As one part of a path on any system."""
    return re.sub(r"[^\w\-.,()+]", "_", text)[:60].strip(".") or "_"
