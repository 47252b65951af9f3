"""Takes images through a model in three steps: prepare each one, submit a batch, and collect its results."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_detr.checkpoints.preprocessing import Normaliser, Preprocessing
from accel_detr.checkpoints.readout import Candidates, Readout
from accel_detr.detection.masking import NotFiniteError, masks_of
from accel_detr.detection.preparing import prepare
from accel_detr.detection.results import Detections
from accel_detr.detection.thresholds import Thresholds
from accel_detr.engine import gate, requested_outputs
from accel_detr.engine.graphs import memory
from accel_detr.engine.graphs.inference import plain_calls_before_capture
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import InputError
from accel_detr.media.images import ImageInput, Size
from accel_detr.media.masks import Mask
from accel_detr.models.masks.forward import MaskFeatures, mask_logits

_LARGEST_SIDE_TRIED = 4096
#: How many masks are made at once. On a CPU, the maps of more would not stay in the cache.
_MASKS_AT_ONCE, _MASKS_AT_ONCE_ON_A_DEVICE = 4, 16


@dataclass(frozen=True)
class Request:
    """The settings for detecting in an image: preprocessing, readout, and which boxes to keep."""

    preprocessing: Preprocessing
    readout: Readout
    thresholds: Thresholds
    #: The label ids to keep. None keeps all.
    label_ids: list[int] | None = None
    clip: bool = True
    #: Objects with a lower score get an empty mask. Tracking and tiles look at their boxes only.
    least_masked_score: float = 0.0

    @cached_property
    def passes(self) -> list[Readout]:
        return self.readout.passes()


@dataclass(frozen=True)
class Item:
    """An image that is ready for the model, or that has an error."""

    request: Request
    #: Yet without boxes.
    result: Detections
    #: [H,W,3] uint8, with the picture in its top left corner. None if there is an error.
    canvas: Tensor | None
    #: The size of the picture on the canvas.
    size: Size

    @property
    def is_padded(self) -> bool:
        return self.canvas is not None and self.size != (self.canvas.shape[1], self.canvas.shape[0])

    @property
    def batch_key(self) -> Hashable:
        """Return what the items of one batch have in common. Their thresholds and label ids may differ."""
        if self.canvas is None:
            return None
        return self.canvas.shape, self.request.preprocessing, self.request.readout.key


@dataclass(frozen=True)
class Batch:
    """Items that have been submitted."""

    items: list[Item]
    batch_size: int
    #: Waits for their candidates. None if the items have errors, and were not sent.
    download: Callable[[], Tensor] | None = None
    #: Tells whether the weights were edited in a way that left no other trace.
    were_weights_edited: Callable[[], bool] = lambda: False
    seconds: float = 0.0
    mask_features: MaskFeatures | None = None


class Runner:
    """Runs an optimized model. `prepare` may be called from any thread, and a device works until `collect`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._normaliser: tuple[tuple[Preprocessing, torch.device], Normaliser] | None = None

    @property
    def runtime(self) -> Runtime:
        return self.model._runtime  # a later `optimize` replaces it

    @property
    def runs_ahead(self) -> bool:
        """Tell whether the device works on after `submit`, so that the next batch should follow before `collect`."""
        return self.runtime.backend.runs_ahead

    def calls_to_warm_up(self) -> int:
        """Return how many calls with one shape it takes until no further one prepares anything."""
        return plain_calls_before_capture(self.runtime) + 1 if self.runtime.graphs else 1

    def prepare(self, image: ImageInput | InputError, request: Request, page: int = 1) -> Item:
        """Decode, resize and pad one image. If that fails, the item's result has the error."""
        return Item(request, *prepare(image, request.preprocessing, page))

    def submit(self, items: list[Item], batch_size: int) -> Batch:
        """Send up to `batch_size` items with one `batch_key` through the model."""
        if any(item.batch_key != items[0].batch_key for item in items[1:]):
            raise ValueError("The items of a batch must have one batch_key.")
        if items[0].canvas is None:
            return Batch(items, batch_size)
        try:
            return memory.with_room(lambda: self._send(items, batch_size), self.model.device)
        except RuntimeError as error:
            if not _lacks_positions(error):
                raise
        return Batch(self._too_small(items), batch_size)

    def collect(self, batch: Batch) -> list[Detections]:
        """Wait for a batch, and return a result for each item."""
        if batch.download is None:
            return [item.result for item in batch.items]
        start = time.perf_counter()
        packed = batch.download().numpy()
        if batch.were_weights_edited():
            self.runtime.cache.drop()
            return self.collect(self.submit(batch.items, batch.batch_size))
        model_ms = 1000 * (batch.seconds + time.perf_counter() - start) / len(batch.items)
        return [
            self._result_of(batch, index, Candidates.unpacked(packed[index]), model_ms)
            for index in range(len(batch.items))
        ]

    def filled_size(self, count: int, batch_size: int, preprocessing: Preprocessing) -> int:
        """Return the size that a batch of this many images runs at. Each size costs a graph or a compilation."""
        if count == 1 or not preprocessing.sizing.buckets:
            return count
        if self._compiles_each_shape():
            return batch_size
        power_of_two = 1 << (count - 1).bit_length()
        return min(power_of_two, batch_size)

    def _send(self, items: list[Item], batch_size: int) -> Batch:
        request, backend = items[0].request, self.runtime.backend
        count = self.filled_size(len(items), batch_size, request.preprocessing)
        with backend.turn(), torch.no_grad():
            start = time.perf_counter()
            inputs = self._inputs_for(items + items[-1:] * (count - len(items)))
            found = []
            with requested_outputs.only(request.readout.outputs if self._may_ask_for_less() else None):
                for readout in request.passes:
                    outputs = self.model(**inputs, **readout.text_inputs(count), return_dict=True)
                    found.append(readout(outputs).packed())
            download = backend.download(found[0] if len(found) == 1 else torch.cat(found, 1))
            were_weights_edited = self._start_checking_weights()  # last, so that the device has its work sooner
        seconds = time.perf_counter() - start
        return Batch(items, batch_size, download, were_weights_edited, seconds, request.readout.mask_features(outputs))

    def _inputs_for(self, items: list[Item]) -> dict[str, Tensor]:
        preprocessing, device, backend = items[0].request.preprocessing, self.model.device, self.runtime.backend
        pixels = backend.upload_stacked([item.canvas for item in items if item.canvas is not None], device)
        sizes = None
        if self._needs_mask(items):
            sizes = backend.upload_stacked([torch.tensor(item.size, dtype=torch.int32) for item in items], device)
        inputs = self._normaliser_for(preprocessing, device)(pixels, sizes, self.model.dtype)
        # Without a mask, attention has faster kernels, and positions are constants.
        if sizes is None or "pixel_mask" not in self.model._argument_names:
            inputs.pop("pixel_mask", None)
        return inputs

    def _needs_mask(self, items: list[Item]) -> bool:
        if not items[0].request.preprocessing.sizing.is_padded:
            return False
        return self._compiles_each_shape() or any(item.is_padded for item in items)

    def _compiles_each_shape(self) -> bool:
        return self.runtime.compile or self.runtime.backend.compiles_each_shape

    def _normaliser_for(self, preprocessing: Preprocessing, device: torch.device) -> Normaliser:
        latest = self._normaliser  # read once, since another thread may replace it
        if latest is None or latest[0] != (preprocessing, device):
            latest = (preprocessing, device), Normaliser(preprocessing, device)
            self._normaliser = latest
        return latest[1]

    def _start_checking_weights(self) -> Callable[[], bool]:
        backend = self.runtime.backend
        if self.model.device.type == "cpu" and not backend.runs_ahead:  # the weight cache has seen to it
            return lambda: False
        return self.runtime.cache.samples(self.model, backend).start()

    def _may_ask_for_less(self) -> bool:
        """Tell whether outputs may be left out. A user's hook or subclass may read any of them."""
        parts = [self.model, *self.model.children()]
        return not (self.model._overrides_forward or gate.has_global_hooks() or any(map(gate.is_intercepted, parts)))

    def _too_small(self, items: list[Item]) -> list[Item]:
        """Return the items with errors. Where the size was chosen for all images, raise the first one."""
        smallest = self._smallest_size(items[0])
        failed = []
        for item in items:
            width, height = item.size
            error = (
                f"At {width}x{height} pixels, {item.result.image or 'this image'} has fewer positions than the model "
                f"has queries. The smallest size that works is {smallest} (--size)."
            )
            if item.request.preprocessing.sizing.rule != "unchanged":
                raise InputError(error)
            failed.append(replace(item, result=replace(item.result, error=error)))
        return failed

    def _smallest_size(self, item: Item) -> int:
        """Return the shortest side that the model takes. It is tried out, since each backbone has its own strides."""
        sizing = item.request.preprocessing.sizing
        step = max(16, sizing.multiple)
        side = step * (max(32, min(item.size)) // step)
        while True:
            side += step
            larger = sizing.with_shorter_side(side)
            size = larger.resized((item.result.width, item.result.height))
            width, height = larger.canvas(size)
            try:
                self._send([replace(item, canvas=torch.zeros(height, width, 3, dtype=torch.uint8), size=size)], 1)
                return side
            except RuntimeError as error:
                if not _lacks_positions(error) or side > _LARGEST_SIDE_TRIED:
                    raise

    def _result_of(self, batch: Batch, index: int, candidates: Candidates, model_ms: float) -> Detections:
        item, start = batch.items[index], time.perf_counter()
        request, result = item.request, item.result
        if not (np.isfinite(candidates.boxes).all() and np.isfinite(candidates.scores).all()):
            return _not_finite(result)
        kept = _selected(candidates, request)
        boxes = kept.boxes
        frame = request.preprocessing.sizing.frame
        if frame:
            boxes = boxes * np.divide(frame * 2, item.size * 2, dtype=np.float32)
        if request.clip:
            boxes = boxes.clip(0, 1)
        result = replace(
            result,
            boxes=boxes * np.array([result.width, result.height] * 2, np.float32),
            scores=kept.scores,
            label_ids=kept.label_ids,
            names=request.readout.names,
            searched=request.label_ids,
            labels=[request.readout.names.get(number, str(number)) for number in kept.label_ids.tolist()],
        )
        timings = {"model": model_ms, "postprocess": 1000 * (time.perf_counter() - start)}
        if batch.mask_features is not None:
            start = time.perf_counter()
            try:
                result = self._with_masks(result, kept, item, partial(self._mask_logits, batch.mask_features, index))
            except NotFiniteError:
                return _not_finite(item.result)
            timings["masks"] = 1000 * (time.perf_counter() - start)
        result.timings = result.timings | timings
        return result

    def _with_masks(
        self, result: Detections, kept: Candidates, item: Item, logits_of: Callable[[Tensor], Tensor]
    ) -> Detections:
        readout, size = item.request.readout, (result.width, result.height)
        assert item.canvas is not None
        share = item.size[0] / item.canvas.shape[1], item.size[1] / item.canvas.shape[0]
        is_masked = kept.scores >= (0 if readout.encloses_masks else item.request.least_masked_score)
        at_once = _MASKS_AT_ONCE_ON_A_DEVICE if self.runs_ahead else _MASKS_AT_ONCE
        by_query = masks_of(kept.queries[is_masked], logits_of, at_once, size, share)
        empty = Mask.empty(size)
        masks = [by_query.get(query, empty) for query in kept.queries.tolist()]
        if not readout.encloses_masks:
            return replace(result, masks=masks)
        boxes = np.array([mask.box for mask in masks], np.float32).reshape(-1, 4)
        return replace(result, boxes=boxes, masks=masks if readout.masks else None)[boxes[:, 2] > 0]

    def _mask_logits(self, features: MaskFeatures, image: int, queries: Tensor) -> Tensor:
        backend, count = self.runtime.backend, len(queries)
        if self.runs_ahead:  # one shape is one compilation, and one choice of kernels
            queries = torch.cat([queries, queries[-1:].expand(_MASKS_AT_ONCE_ON_A_DEVICE - count)])

        def run() -> Tensor:
            with backend.turn(), torch.no_grad():
                logits = mask_logits(self.model, features, image, backend.upload(queries, self.model.device))
                return backend.download(logits.float())()[:count]

        return memory.with_room(run, self.model.device)


def _not_finite(result: Detections) -> Detections:
    name = result.image or "this image"
    return replace(result, error=f"The model's output for {name} is not finite. Check its weights, or try fp32.")


def _selected(candidates: Candidates, request: Request) -> Candidates:
    """Return the candidates that were asked for, the most confident first."""
    is_kept = request.thresholds.are_reached(candidates.scores, candidates.label_ids)
    if request.label_ids is not None:
        is_kept &= np.isin(candidates.label_ids, request.label_ids)
    kept = candidates.at(is_kept)
    kept = kept.at(np.argsort(-kept.scores, kind="stable"))
    if request.readout.overlap_limit is None:
        return kept
    from torchvision.ops import batched_nms

    tensors = map(torch.from_numpy, (kept.boxes, kept.scores, kept.label_ids))
    return kept.at(batched_nms(*tensors, request.readout.overlap_limit).numpy())


def _lacks_positions(error: RuntimeError) -> bool:
    """Tell whether a two-stage model's `topk` has found fewer positions than it has queries."""
    return "selected index k out of range" in str(error) or "k not in range" in str(error)
