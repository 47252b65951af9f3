"""`Detector`: images in, boxes out."""

import copy
import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from accel_detr.api import optimize
from accel_detr.checkpoints import loading
from accel_detr.checkpoints.finding import find_checkpoint
from accel_detr.checkpoints.names import full_name
from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.checkpoints.readout import PROMPTED, Readout, scoring_of
from accel_detr.common.limits import check_whole_numbers
from accel_detr.data.finding import find_sources, names_several
from accel_detr.data.images import Decoding
from accel_detr.data.labels.class_names import ids_named
from accel_detr.data.levels import checked_levels
from accel_detr.data.source import Source, told_apart
from accel_detr.data.urls import UrlOptions
from accel_detr.detection.batches import BatchRunner, Query, canvas_shape
from accel_detr.detection.devices import Device, move_to
from accel_detr.detection.preparing import is_one_image, prepare, take
from accel_detr.detection.results import Detections
from accel_detr.detection.streams import available_cores
from accel_detr.detection.tiles import detect_in_tiles
from accel_detr.detection.videos import VideoDetector, VideoOptions
from accel_detr.errors import InputError
from accel_detr.models.rewrite import find_detector
from accel_detr.models.root import Root

#: What models call the ids that their data set lacks.
_UNUSED = re.compile(r"(?i)n/a|none|_*background_*")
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
        keep_images: Whether a result holds on to its picture, for `draw`. By default it holds one that cannot be read
            again: given in memory, downloaded, or a stream's frame. True also holds the frames of video files.
        max_pixels: Refuse pictures and frames with more pixels. Default, and at most: 300 million.
        levels: The values of black and white in pictures with more than 8 bits. Default: those that the model was
            trained with, or else each picture's own.
        fast_decode: Decode a large JPEG at a reduced size. It is quicker, and moves scores a little.
        bgr: Whether arrays and tensors have their colours in OpenCV's order.
        keep_query: Show URLs with their whole queries, which may hold secrets.
        insecure: Accept any server's certificate, such as a camera's own.
        tile: Cut larger pictures into overlapping tiles of this many pixels. `size` then applies to each tile.
        device: Such as "cpu" or "cuda:1". Default: that of the best backend.
    """

    #: Deformable and Conditional DETR's processors take the best 100 boxes. Dense scenes need more.
    least_candidates = 100
    tile: int | None = None
    #: What tells it from others that were loaded by the same name, such as a hub model's commit.
    model_version: str | None = None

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
        keep_images: bool | None = None,
        max_pixels: int | None = None,
        levels: Sequence[float] | None = None,
        fast_decode: bool = False,
        bgr: bool = False,
        keep_query: bool = False,
        insecure: bool = False,
        tile: int | None = None,
        device: Device = None,
    ) -> None:
        check_whole_numbers(size=size, batch_size=batch_size, workers=workers, tile=tile, max_pixels=max_pixels)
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
        settings = settings.with_decoding(
            max_pixels=max_pixels, levels=checked_levels(levels), is_fast=fast_decode, bgr=bgr
        )
        sizing = settings.sizing.with_shorter_side(size) if size else settings.sizing
        self.preprocessing = replace(settings, sizing=replace(sizing, buckets=buckets))
        self.batch_size = batch_size or (1 if on_cpu else 8)
        self.threshold = (0.3 if self._prompted else 0.5) if threshold is None else threshold
        self.classes, self.clip, self.keep_images, self.tile = classes, clip, keep_images, tile
        self.keep_query, self.insecure = keep_query, insecure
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
        revision: str | None = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> "Detector":
        """Load a hub model, a folder or a PEFT adapter, and `optimize` it. Graphs default to on wherever they work.

        `options` go to the constructor.
        """
        checkpoint = find_checkpoint(full_name(name_or_path, revision, subfolder), allow_pickle)
        model = loading.load_model(checkpoint, allow_pickle)
        processor = loading.load_processor(checkpoint, with_tokenizer=scoring_of(model) in PROMPTED)
        optimize(model, move_to(device, model, backend), precision, graphs, compile)
        detector = cls(model, processor, **options)
        detector.model_version = checkpoint.version
        return detector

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
        bgr: bool | None = None,
    ) -> Any:
        """Return `Detections` for one image, and a list for a list, folder, glob, 4-D array or TIFF of several pages.

        Any other iterable gives a lazy iterator.

        An image is a path, URL, file's bytes, PIL image, or RGB array or tensor. With `errors="record"`, one that
        cannot be read gets a result with `error` set, and the rest go on.

        Wherever there is a video, camera or stream, the result is an iterator, with every `stride`th frame of its first
        `duration` seconds. `track` gives its objects ids. `videos` takes a folder's videos too, and `live` says that
        a URL is a stream.
        """
        if errors not in ("raise", "record"):
            raise InputError(f"errors must be 'raise' or 'record', not {errors!r}.")
        detector = self._varied(size, bgr)
        query, options = detector._query(threshold, classes), VideoOptions(stride, track, duration)
        items: Iterable[Any]
        if names_several(images):
            items = find_sources([os.fsdecode(images)], videos, UrlOptions(live, self.keep_query, self.insecure))
        elif is_one_image(images) or not isinstance(images, Iterable):
            image = self._source_of(images, live)
            if not (_is_video(image) or track):
                pages = list(_checked(detector._detect([take(image, detector._decoding)], query), errors))
                return pages if len(pages) > 1 else pages[0]
            items = [image]
        elif isinstance(images, list | tuple):
            items = told_apart(self._source_of(image, live) for image in images)
        else:
            items = (self._source_of(image, live) for image in images)

        has_videos = isinstance(items, list) and any(map(_is_video, items))
        results = _checked(detector._results(items, query, options, has_videos), errors)
        is_finite = isinstance(items, list) or hasattr(images, "ndim")
        return list(results) if is_finite and not has_videos else results

    def _varied(self, size: int | None, bgr: bool | None) -> "Detector":
        """Return this detector, or a copy that has one call's own settings."""
        if size is None and bgr is None:
            return self
        check_whole_numbers(size=size)
        settings = self.preprocessing.with_decoding(bgr=bgr)
        if size is not None:
            settings = replace(settings, sizing=settings.sizing.with_shorter_side(size))
        detector = copy.copy(self)
        detector.preprocessing = settings
        return detector

    @property
    def _decoding(self) -> Decoding:
        return self.preprocessing.decoding

    def _source_of(self, image: Any, live: bool = False) -> Any:
        """Return a path or a URL as a `Source`, and anything else as it is."""
        if isinstance(image, str | os.PathLike):
            return Source.of(image, UrlOptions(live, self.keep_query, self.insecure))
        return image

    def _results(
        self, items: Iterable[Any], query: Query, options: VideoOptions, has_videos: bool
    ) -> Iterator[Detections]:
        for are_videos, run in itertools.groupby(items, _is_video):
            if are_videos:
                for video in run:
                    yield from self._for_videos(query, options).follow(video)
            elif options.track and not has_videos:
                first = next(run)
                refusal = first.refusal if isinstance(first, Source) else None
                raise InputError(
                    refusal or "track needs a video, camera or stream by its name. For a folder's, pass videos=True."
                )
            else:
                yield from self._detect((take(image, self._decoding) for image in run), query)

    def for_videos(self, options: VideoOptions) -> VideoDetector:
        """Return what follows videos with this detector's settings, also from where an earlier run stopped."""
        return self._for_videos(self._query(None, None), options)

    def _for_videos(self, query: Query, options: VideoOptions) -> VideoDetector:
        def detect(frames: Iterable[Any], threshold: float, wanted: list[int] | None) -> Iterator[Detections]:
            return self._detect(frames, replace(query, threshold=threshold, wanted=wanted))

        names = dict(query.readout.names)
        return VideoDetector(detect, names, query.threshold, query.wanted, options, self._decoding, self.keep_images)

    def _detect(self, sources: Iterable[Any], query: Query) -> Iterator[Detections]:
        if self.tile is None:
            return self._in_batches(sources, query)
        all_boxes = partial(self._in_batches, query=replace(query, threshold=0))
        results = detect_in_tiles(sources, self.tile, all_boxes, self._decoding, self.takes_all_pages)
        return (self._released(result[result.scores >= query.threshold]) for result in results)

    def warm_up(self, images: Any, *, classes: Classes = None) -> None:
        """Prepare kernels and capture graphs for images of these sizes, alone and in batches.

        A server calls this before it starts its threads, so that no request waits for a capture or can spoil one.
        """
        query = self._query(None, classes)
        given = [images] if is_one_image(images) else images
        sources = (take(self._source_of(image), self._decoding) for image in given)
        items = [prepare(source, self.preprocessing) for source in sources]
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


def _is_video(image: Any) -> bool:
    return isinstance(image, Source) and image.is_video


def _checked(results: Iterable[Detections], errors: str) -> Iterator[Detections]:
    for result in results:
        if result.error and errors == "raise":
            raise InputError(result.error)
        yield result


def _ids_of(name: str | int, names: dict[int, str]) -> list[int]:
    ids = ids_named(name.strip(), names) if isinstance(name, str) else []
    if not ids and str(name).strip().isdecimal() and int(name) in names:
        if _UNUSED.fullmatch(names[int(name)]):
            used = [f"{number} is {label!r}" for number, label in sorted(names.items()) if not _UNUSED.fullmatch(label)]
            raise InputError(f"This model does not use the id {name}. In it, {', '.join(used[:3])}. Name the class.")
        return [int(name)]
    if not ids:
        known = sorted(set(names.values()))
        close = difflib.get_close_matches(str(name), known, n=3)
        advice = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"It has: {', '.join(known)}."
        raise InputError(f"The model has no class {name!r}. {advice}")
    return ids
