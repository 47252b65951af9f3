"""Chooses validation images where a data set names none.

A picture's own bytes decide its side, so adding others moves none. Frames of a video stay together, since a model that
has learnt a frame's neighbours as good as knows the frame.
"""

import hashlib
import itertools
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from accel_detr.labels.dataset import LabelledImage, LabelledSet
from accel_detr.media.images import read_picture
from accel_detr.runs.files import checksum

_SHARE = 0.1
#: A shorter run of frames goes to one side as a whole.
_LONG_VIDEO = 10
#: The correlation of thumbnails above which two pictures with consecutive numbers show one scene.
_ALIKE = 0.9
_THUMBNAIL = (16, 16)
_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\D*)")
_NAMED_AS_FRAME = re.compile(r"(?i)(.*(?:frame|[_.](?:mp4|mov|avi|mkv))[-_. ]?)(\d{1,18})(.*)")
#: Label Studio puts this before the name of each file that is uploaded.
_LABEL_STUDIO_START = re.compile(r"^[0-9a-f]{8}-")
#: Roboflow gives each augmented copy of a picture a name with this after the original's.
_ROBOFLOW_ENDING = re.compile(r"\.rf\.[0-9a-zA-Z]+$")


#: A picture, with its augmented copies.
Frame = list[LabelledImage]


class Look(NamedTuple):
    """What is known of a picture's contents."""

    #: The checksum of the picture's file.
    checksum: int | None
    #: The same for a copy with other metadata, or in another lossless format.
    pixels: bytes
    #: Grey, without its mean, and of length 1.
    thumbnail: np.ndarray


def look_at(path: str) -> Look:
    image = read_picture(path, lambda _: (64, 64)).image
    grey = np.asarray(image.convert("L").resize(_THUMBNAIL, Image.Resampling.BOX), np.float32).ravel()
    grey -= grey.mean()
    grey /= max(float(np.linalg.norm(grey)), 1e-6)
    return Look(checksum(path), hashlib.sha256(image.tobytes()).digest()[:12], grey.astype(np.float16))


def hold_out(dataset: LabelledSet, looks: dict[str, Look]) -> tuple[LabelledSet, LabelledSet, str | None]:
    """Return the images for training and for validation, and a line about videos if there are any."""
    chosen: list[LabelledImage] = []
    scenes: list[list[LabelledImage]] = []
    videos: list[list[LabelledImage]] = []
    for frames in _groups(dataset.images, looks):
        group = [image for frame in frames for image in frame]
        if len(frames) < _LONG_VIDEO:
            scenes.append(group)
            continue
        videos.append(group)
        for frame in frames[-round(_SHARE * len(frames)) :]:
            chosen += frame
    scenes.sort(key=lambda scene: _draw(looks[scene[0].path]))
    chosen += [image for scene in scenes if _draw(looks[scene[0].path]) < _SHARE for image in scene]

    paths = {image.path for image in chosen}
    labelled = [group for group in (*scenes, *videos) if _has_boxes(group)]
    # Each side needs a box, however few pictures there are.
    if len(labelled) == 1 and not _has_boxes(chosen):
        with_boxes = [image for image in labelled[0] if image.annotations]
        paths |= {image.path for image in with_boxes[1:][-1:]}
    elif labelled and not _has_boxes(chosen):
        paths |= {image.path for image in labelled[0]}
    if labelled and not _has_boxes([image for image in dataset.images if image.path not in paths]):
        with_boxes = [image for image in labelled[-1] if image.annotations]
        paths -= {image.path for image in (labelled[-1] if len(labelled) > 1 else with_boxes[:1])}

    note = None
    if videos:
        count = sum(len(video) for video in videos)
        note = (
            f"{count} images look like the frames of {len(videos)} videos, such as {videos[0][0].path}. "
            "The last tenth of each is held out. Other videos would be a fairer test."
        )
    return *_split(dataset, paths), note


def held_out_by_seed(dataset: LabelledSet, seed: int) -> tuple[LabelledSet, LabelledSet]:
    """Return the training and validation sets as a run of format 1 or 2 drew them."""
    paths: set[str] = set()
    for has_boxes in (True, False):
        group = [image.path for image in dataset.images if bool(image.annotations) == has_boxes]
        paths |= set(random.Random(seed).sample(group, max(has_boxes and len(group) > 1, int(_SHARE * len(group)))))
    return _split(dataset, paths)


def _split(dataset: LabelledSet, held_out: set[str]) -> tuple[LabelledSet, LabelledSet]:
    training = [image for image in dataset.images if image.path not in held_out]
    validation = [image for image in dataset.images if image.path in held_out]
    return replace(dataset, images=training), replace(dataset, images=validation)


def _has_boxes(images: list[LabelledImage]) -> bool:
    return any(image.annotations for image in images)


def _draw(look: Look) -> float:
    """Return a number from 0 to 1 that depends on the file alone."""
    return int.from_bytes(hashlib.sha256(str(look.checksum).encode()).digest()[:4], "big") / 2**32


def _groups(images: list[LabelledImage], looks: dict[str, Look]) -> Iterator[list[Frame]]:
    """Yield the frames that belong together, in the order of their numbers."""
    series: dict[tuple[object, ...], dict[int, Frame]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        folder, name = os.path.split(image.path)
        stem = _ROBOFLOW_ENDING.sub("", os.path.splitext(name)[0])
        named_as_frame = _NAMED_AS_FRAME.fullmatch(_LABEL_STUDIO_START.sub("", stem))
        match = named_as_frame or _NUMBERED.fullmatch(stem)
        start, number, end = match.groups() if match else (stem, "0", "")
        series[bool(named_as_frame), start, end, folder, image.size][int(number)].append(image)
    for (is_named_as_frames, *_), by_number in series.items():
        frames = [by_number[number] for number in sorted(by_number)]
        group = [frames[0]]
        for before, after in itertools.pairwise(frames):
            likeness = looks[before[0].path].thumbnail.astype(np.float32) @ looks[after[0].path].thumbnail
            if not (is_named_as_frames or likeness > _ALIKE):
                yield group
                group = []
            group.append(after)
        yield group
