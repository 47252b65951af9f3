"""Sends batches of prepared images through the model, and turns its candidates into boxes."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from accel_detr.checkpoints.preprocessing import Normaliser, Preprocessing
from accel_detr.checkpoints.readout import Readout
from accel_detr.detection.preparing import Prepared, map_pages, prepare
from accel_detr.detection.results import Detections
from accel_detr.detection.streams import map_in_started_batches
from accel_detr.engine import gate, wanted
from accel_detr.errors import InputError


@dataclass(frozen=True)
class Query:
    readout: Readout
    threshold: float
    wanted: list[int] | None

    @cached_property
    def passes(self) -> list[Readout]:
        return self.readout.passes()


class BatchRunner:
    """The part of `Detector` that runs the model. Users may change these settings between calls."""

    model: Any
    preprocessing: Preprocessing
    batch_size: int
    workers: int
    clip: bool
    keep_images: bool | None = None
    #: False where labels or comparisons are for the first page of each file.
    takes_all_pages = True
    _normaliser: tuple[Any, Any] = None, None

    def _in_batches(self, sources: Iterable[Any], query: Query) -> Iterator[Detections]:
        def work(source: Any, page: int) -> Prepared:
            return prepare(source, self.preprocessing, page)

        ahead = self.workers + 2 * self.batch_size
        prepared = map_pages(work, sources, self.workers, ahead, self.takes_all_pages)
        start = partial(self._start, query=query)
        overlaps = self.model._runtime.backend.runs_ahead
        return map_in_started_batches(start, prepared, canvas_shape, self.batch_size, overlaps)

    def _filled(self, count: int) -> int:
        """The batch size that this many images run at. Each size is one more graph, or one more compilation."""
        runtime = self.model._runtime
        if count == 1 or not self.preprocessing.sizing.buckets:
            return count
        if runtime.compile or runtime.backend.compiles_each_shape:
            return self.batch_size
        return min(1 << (count - 1).bit_length(), self.batch_size)

    def _start(self, batch: list[Prepared], query: Query) -> Callable[[], list[Detections]]:
        """Sends the batch to the device. The result waits for it."""
        if batch[0].canvas is None:
            return lambda: [item.result for item in batch]
        try:
            with self.model._runtime.backend.turn(), torch.no_grad():
                return self._send(batch, query)
        except RuntimeError as error:
            if not _lacks_positions(error):
                raise
        width, height = batch[0].size
        fault = (
            f"At {width}x{height} pixels, {batch[0].result.image or 'this image'} has fewer positions than the model "
            f"has queries. The smallest size that works is {self._smallest_size(batch[0], query)} (--size)."
        )
        if self.preprocessing.sizing.rule != "unchanged":
            raise InputError(fault)
        return lambda: [replace(item.result, error=fault) for item in batch]

    def _smallest_size(self, item: Prepared, query: Query) -> int:
        """Found by trying, since each backbone has strides of its own."""
        step = max(16, self.preprocessing.sizing.multiple)
        side = step * (max(32, min(item.size)) // step)
        while True:
            side += step
            sizing = self.preprocessing.sizing.with_shorter_side(side)
            size = sizing.resized((item.result.width, item.result.height))
            blank = item._replace(canvas=torch.zeros(*sizing.canvas(size)[::-1], 3, dtype=torch.uint8), size=size)
            try:
                with self.model._runtime.backend.turn(), torch.no_grad():
                    self._send([blank], query)
                return side
            except RuntimeError as error:
                if not _lacks_positions(error) or side > 4096:
                    raise

    def _send(self, batch: list[Prepared], query: Query) -> Callable[[], list[Detections]]:
        start, device, backend = time.perf_counter(), self.model.device, self.model._runtime.backend
        filled = batch + batch[-1:] * (self._filled(len(batch)) - len(batch))
        pixels, sizes = backend.upload_stacked([item.canvas for item in filled], device), None
        is_padded = self.preprocessing.sizing.is_padded
        if is_padded:
            sizes = backend.upload_stacked([torch.tensor(item.size, dtype=torch.int32) for item in filled], device)
        if self._normaliser[0] != (self.preprocessing, device):
            self._normaliser = (self.preprocessing, device), Normaliser(self.preprocessing, device)
        inputs = self._normaliser[1](pixels, sizes, self.model.dtype)
        # Without a mask, attention has faster kernels, and positions are constants.
        if not is_padded or "pixel_mask" not in self.model._argument_names:
            inputs.pop("pixel_mask", None)
        were_edited = self._start_checking_weights()
        with wanted.only(query.readout.outputs if self._may_ask_for_less() else None):
            found = [
                part(self.model(**inputs, **part.text_inputs(len(filled)), return_dict=True)) for part in query.passes
            ]
        copy, busy = backend.download(found[0] if len(found) == 1 else torch.cat(found, 1)), time.perf_counter() - start

        def finish() -> list[Detections]:
            start = time.perf_counter()
            candidates = copy().numpy()
            if were_edited():
                self.model._runtime.cache.drop()
                return self._start(batch, query)()
            share = 1000 * (busy + time.perf_counter() - start) / len(batch)
            return [self._finish(item, rows, query, share) for item, rows in zip(batch, candidates, strict=False)]

        return finish

    def _start_checking_weights(self) -> Callable[[], bool]:
        """Return what tells whether weights on a device were edited in a way that left no other trace."""
        runtime = self.model._runtime
        if self.model.device.type == "cpu" and not runtime.backend.runs_ahead:
            return lambda: False
        return runtime.cache.samples(self.model, runtime.backend).start()

    def _may_ask_for_less(self) -> bool:
        """Code of the user's may read any output."""
        parts = [self.model, *self.model.children()]
        return not (self.model._overrides_forward or gate.has_global_hooks() or any(map(gate.is_intercepted, parts)))

    def _released(self, result: Detections) -> Detections:
        """Return the result, without its picture if that is in memory and is not to be kept."""
        if self.keep_images is False and not isinstance(result.source, str):
            result.source = None
        return result

    def _finish(self, item: Prepared, rows: np.ndarray, query: Query, model_ms: float) -> Detections:
        start, result = time.perf_counter(), self._released(item.result)
        if not np.isfinite(rows).all():
            error = (
                f"The model's output for {result.image or 'this image'} is not finite. Check its weights, or try fp32."
            )
            return replace(result, error=error)
        rows = rows[rows[:, 4] >= query.threshold]
        rows = rows if query.wanted is None else rows[np.isin(rows[:, 5], query.wanted)]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        if query.readout.overlap_limit is not None:
            from torchvision.ops import batched_nms

            found = torch.from_numpy(rows)
            rows = rows[batched_nms(found[:, :4], found[:, 4], found[:, 5], query.readout.overlap_limit).numpy()]
        boxes = rows[:, :4]
        if frame := self.preprocessing.sizing.frame:
            boxes = boxes * np.divide(frame * 2, item.size * 2, dtype=np.float32)
        boxes = boxes.clip(0, 1) if self.clip else boxes
        result.boxes = boxes * np.array([result.width, result.height] * 2, np.float32)
        result.scores, result.label_ids = rows[:, 4].copy(), rows[:, 5].astype(np.int64)
        result.labels = [query.readout.names.get(number, str(number)) for number in result.label_ids.tolist()]
        result.timings |= {"model": model_ms, "postprocess": 1000 * (time.perf_counter() - start)}
        return result


def _lacks_positions(error: RuntimeError) -> bool:
    """A two-stage model selects its queries among the positions, with `topk`."""
    return "selected index k out of range" in str(error) or "k not in range" in str(error)


def canvas_shape(item: Prepared) -> torch.Size | None:
    return None if item.canvas is None else item.canvas.shape
