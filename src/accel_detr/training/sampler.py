"""Which images make up each step, and on which canvas. It depends on the seed and the epoch alone."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

from accel_detr.labels.dataset import LabelledSet
from accel_detr.losses.targets import bucket_for
from accel_detr.media.images import Size
from accel_detr.media.resizing import Sizing

_USUAL = 90  # percent of the images


class Draw(NamedTuple):
    image: int
    canvas: Size
    seed: int
    #: Whether augmentation may crop and shrink the image.
    cropped: bool


class StepSampler(Sampler[Draw]):
    """Samples the images and the canvas of each training step.

    There is a wide canvas, a tall one and two label buckets, so an epoch has four shapes at most. A step's images, over
    all processes and accumulated batches, share a canvas. The last step is filled with repeats.
    """

    def __init__(self, dataset: LabelledSet, sizing: Sizing, step_size: int, seed: int, cropped_epochs: int) -> None:
        self._step_size, self._seed, self._cropped_epochs = step_size, seed, cropped_epochs
        self.steps_per_epoch = math.ceil(len(dataset.images) / step_size)
        self.epoch = 0

        sizing = replace(sizing, buckets=True)
        self._is_tall = [image.size[0] < image.size[1] for image in dataset.images]
        self._canvases: dict[bool, Size] = {}
        for tall in set(self._is_tall):
            sizes = [
                image.size for image, is_tall in zip(dataset.images, self._is_tall, strict=True) if is_tall == tall
            ]
            width, height = np.percentile(
                [sizing.resized(size) for size in sizes], _USUAL, axis=0, method="lower"
            ).tolist()
            self._canvases[tall] = sizing.canvas((width, height))
        counts = [len(image.annotations) for image in dataset.images]
        self.label_buckets = sorted({bucket_for(int(np.percentile(counts, share))) for share in (_USUAL, 100)})

    @property
    def canvases(self) -> list[Size]:
        return sorted(set(self._canvases.values()))

    def __len__(self) -> int:
        return self.steps_per_epoch * self._step_size

    def __iter__(self) -> Iterator[Draw]:
        draw = random.Random(f"{self._seed} {self.epoch}")
        order = draw.sample(range(len(self._is_tall)), len(self._is_tall))
        order = sorted(
            itertools.islice(itertools.cycle(order), len(self)), key=lambda i: self._canvases[self._is_tall[i]]
        )
        steps = [order[start : start + self._step_size] for start in range(0, len(order), self._step_size)]
        for step in draw.sample(steps, len(steps)):
            canvas = self._canvases[self._is_tall[step[len(step) // 2]]]  # the majority's
            yield from (Draw(image, canvas, draw.getrandbits(63), self.epoch < self._cropped_epochs) for image in step)
