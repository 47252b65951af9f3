"""`Detector`: images in, boxes out."""

import copy
import difflib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from accel_detr.api import optimize
from accel_detr.checkpoints import loading
from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.checkpoints.readout import PROMPTED, Readout, scoring_of
from accel_detr.common.limits import check_whole_numbers
from accel_detr.data.labels.class_names import ids_named
from accel_detr.data.sources import find_images, is_video, names_several
from accel_detr.data.video.names import addressed
from accel_detr.detection.batches import BatchRunner, Query, canvas_shape
from accel_detr.detection.devices import Device, move_to
from accel_detr.detection.preparing import is_one_image, prepare, take
from accel_detr.detection.results import Detections
from accel_detr.detection.streams import available_cores
from accel_detr.detection.tiles import detect_in_tiles
from accel_detr.detection.videos import Position, VideoOptions, follow
from accel_detr.errors import InputError
from accel_detr.models.rewrite import find_detector
from accel_detr.models.root import Root

Classes = str | Sequence[str | int] | None


class Detector(BatchRunner):
    """Runs a detector over images and videos. Decoding runs in threads, beside the model.

    Args:
        model: A supported transformers detector. It is put in eval mode, and optimized unless it already is.
        processor: Its image processor; for a model with text prompts, the processor that also has the tokenizer.
        threshold: The lowest score to keep. Default: 0.5, or 0.3 with text prompts.
        classes: Names or ids to keep. For Grounding DINO and OmDet-Turbo, the phrases to look for.
        size: The shorter side that images are resized to. Default: the processor's.
        batch_size: Default: 1 on a CPU, 8 on an accelerator.
        buckets: Pad images to a few shapes. Default: on an accelerator, or with `compile`.
        clip: Cut boxes off at the image's edge.
        workers: Decoding threads. Default: one for each core, up to 16.
        keep_images: Whether a result holds on to an image that was given in memory or downloaded, for `draw`.
        tile: Cut larger pictures into overlapping tiles of this many pixels. `size` then applies to each tile.
        device: Such as "cpu" or "cuda:1". Default: that of the best backend.
    """

    #: Deformable and Conditional DETR's processors take the best 100 boxes. Dense scenes need more.
    least_candidates = 100
    tile: int | None = None

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        threshold: float | None = None,
        classes: Classes = None,
        size: int | None = None,
        batch_size: int | None = None,
        buckets: bool | None = None,
        clip: bool = True,
        workers: int | None = None,
        keep_images: bool = True,
        tile: int | None = None,
        device: Device = None,
    ) -> None:
        check_whole_numbers(size=size, batch_size=batch_size, workers=workers, tile=tile)
        self.model: Any = find_detector(model)[0]
        self._prompted = PROMPTED.get(scoring_of(self.model))
        self._tokenizer = getattr(processor, "tokenizer", None)
        if self._prompted and self._tokenizer is None:
            raise InputError(f"{type(self.model).__name__} needs a processor with a tokenizer. Use AutoProcessor.")
        if not isinstance(find_detector(model)[0], Root):
            optimize(model, move_to(device, model))
        elif device is not None:
            was: Any = self.model._runtime
            optimize(model, move_to(device, model), str(was.precision), was.graphs and None, was.compile)
        model.eval()

        on_cpu = self.model.device.type == "cpu"
        runtime: Any = self.model._runtime
        buckets = bool(not on_cpu or runtime.graphs or runtime.compile) if buckets is None else buckets
        settings = Preprocessing.of(processor, self.model.config)
        sizing = settings.sizing.with_shorter_side(size) if size else settings.sizing
        self.preprocessing = replace(settings, sizing=replace(sizing, buckets=buckets))
        self.batch_size = batch_size or (1 if on_cpu else 8)
        self.threshold = (0.3 if self._prompted else 0.5) if threshold is None else threshold
        self.classes, self.clip, self.keep_images, self.tile = classes, clip, keep_images, tile
        self.workers = workers or min(16, available_cores())
        if classes is not None or not self._prompted:
            self._query(None, None).readout.passes()  # wrong settings are refused now

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        backend: str = "auto",
        precision: str = "fp32",
        graphs: bool | None = None,
        compile: bool = False,
        allow_pickle: bool = False,
        device: Device = None,
        **options: Any,
    ) -> "Detector":
        """Load a hub model or folder and `optimize` it. Graphs default to on wherever they work.

        `options` go to the constructor.
        """
        model = loading.load_model(name_or_path, allow_pickle)
        processor = loading.load_processor(name_or_path, with_tokenizer=scoring_of(model) in PROMPTED)
        return cls(optimize(model, move_to(device, model, backend), precision, graphs, compile), processor, **options)

    @property
    def takes_prompts(self) -> bool:
        return self._prompted is not None

    def names(self, classes: Classes = None) -> dict[int, str]:
        """The name of each label id."""
        return dict(self.readout(classes).names)

    def readout(self, classes: Classes = None) -> Readout:
        """What prompts the model, and turns its outputs into candidates."""
        return self._query(None, classes).readout

    def __call__(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        classes: Classes = None,
        errors: Literal["raise", "record"] = "raise",
        size: int | None = None,
        stride: int = 1,
        track: bool = False,
        duration: float | None = None,
        videos: bool = False,
        live: bool = False,
    ) -> Any:
        """`Detections` for one image, a list for a list, folder, glob or 4-D array, and else a lazy iterator.

        An image is a path, URL, file's bytes, PIL image, or RGB array or tensor. With `errors="record"`, one that
        cannot be read gets a result with `error` set, and the rest go on.

        Wherever there is a video, camera or stream, the result is an iterator, with every `stride`th frame of its first
        `duration` seconds. `track` gives its objects ids. `videos` takes a folder's videos too, and `live` says that
        a URL is a stream.
        """
        if errors not in ("raise", "record"):
            raise InputError(f"errors must be 'raise' or 'record', not {errors!r}.")
        if size is not None:
            check_whole_numbers(size=size)
            self, sizing = copy.copy(self), self.preprocessing.sizing.with_shorter_side(size)
            self.preprocessing = replace(self.preprocessing, sizing=sizing)
        query, options = self._query(threshold, classes), VideoOptions(stride, track, duration)
        images = find_images([os.fspath(images)], videos, live) if names_several(images) else addressed(images, live)
        if is_one_image(images) or not isinstance(images, Iterable):
            if not (is_video(images) or track):
                return next(_checked(self._detect([take(images)], query), errors))
            images = [images]
        is_finite = isinstance(images, list | tuple) or hasattr(images, "ndim")
        images = map(partial(addressed, live=live), images) if not is_finite else images
        if isinstance(images, list | tuple):
            images = [addressed(image, live) for image in images]
            is_finite = not any(map(is_video, images))

        has_videos = isinstance(images, list | tuple) and not is_finite

        def results() -> Iterator[Detections]:
            for are_videos, run in itertools.groupby(images, is_video):
                if track and not (are_videos or has_videos):
                    raise InputError(
                        "track needs a video, camera or stream by its name. For a folder's, pass videos=True."
                    )
                if not are_videos:
                    yield from self._detect(map(take, run), query)
                for name in run if are_videos else []:
                    yield from self._follow(os.fspath(name), query, options, Position())

        return list(_checked(results(), errors)) if is_finite else _checked(results(), errors)

    def follow(self, video: str, options: VideoOptions, after: Position) -> Generator[Detections, None, None]:
        """The results for a video from a position on, with errors recorded."""
        return self._follow(addressed(video), self._query(None, None), options, after)

    def _follow(
        self, video: str, query: Query, options: VideoOptions, after: Position
    ) -> Generator[Detections, None, None]:
        def detect(frames: Iterable[Any], threshold: float) -> Iterator[Detections]:
            return self._detect(frames, replace(query, threshold=threshold))

        return follow(video, detect, query.threshold, options, after)

    def _detect(self, sources: Iterable[Any], query: Query) -> Iterator[Detections]:
        if self.tile is None:
            return self._in_batches(sources, query)
        results = detect_in_tiles(sources, self.tile, partial(self._in_batches, query=replace(query, threshold=0)))
        kept = (result[result.scores >= query.threshold] for result in results)
        return kept if self.keep_images else (replace(result, source=result.image) for result in kept)

    def warm_up(self, images: Any, *, classes: Classes = None) -> None:
        """Prepare kernels and capture graphs for images of these sizes, alone and in batches.

        A server calls this before it starts its threads, so that no request waits for a capture or can spoil one.
        """
        query = self._query(None, classes)
        items = [prepare(take(image), self.preprocessing) for image in ([images] if is_one_image(images) else images)]
        for item in {canvas_shape(item): item for item in items}.values():
            for count in sorted({self._filled(count) for count in range(1, self.batch_size + 1)}):
                for _ in range(1 + self.model._runtime.graphs):
                    list(_checked(self._start([item] * count, query)(), "raise"))

    @contextmanager
    def for_one_image(self) -> Iterator[None]:
        """Inside, a CPU packs each layer's weights as it reaches them, and keeps no copy for calls that never come."""
        runtime = self.model._runtime
        runs_once = self.tile is None and not (self._prompted or runtime.graphs or runtime.compile)
        runtime.keeps_weights = not (runs_once and self.model.device.type == "cpu" and not runtime.cache.values())
        try:
            yield
        finally:
            if not runtime.keeps_weights:
                runtime.keeps_weights = True
                runtime.cache.drop()

    def _query(self, threshold: float | None, classes: Classes) -> Query:
        threshold = self.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold must be between 0 and 1, not {threshold}.")
        classes = self.classes if classes is None else classes
        if isinstance(classes, str):  # Grounding DINO's own form is "a cat. a dog."
            classes = classes.split(".") if self._prompted else [classes]
        if self._prompted:
            phrases = [phrase for text in classes or [] if (phrase := str(text).strip())]
            learnt = [name for name in self.model.config.id2label.values() if not name.startswith("LABEL_")]
            if not (phrases := learnt if classes is None else phrases):
                raise InputError("This model finds what you name. Pass classes=['a cat', 'a dog'] (--classes).")
            return Query(self._prompted(self.model, self._tokenizer, phrases), threshold, None)
        readout = Readout(self.model)
        readout.least_candidates = self.least_candidates
        ids = None if classes is None else [number for name in classes for number in _ids_of(name, readout.names)]
        return Query(readout, threshold, ids)


def _checked(results: Iterable[Detections], errors: str) -> Iterator[Detections]:
    for result in results:
        if result.error and errors == "raise":
            raise InputError(result.error)
        yield result


def _ids_of(name: str | int, names: dict[int, str]) -> list[int]:
    ids = ids_named(name.strip(), names) if isinstance(name, str) else []
    if not ids and str(name).strip().isdecimal() and int(name) in names:
        return [int(name)]
    if not ids:
        known = sorted(set(names.values()))
        close = difflib.get_close_matches(str(name), known, n=3)
        advice = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"It has: {', '.join(known)}."
        raise InputError(f"The model has no class {name!r}. {advice}")
    return ids
