"""Holds a file to its model, in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor

from accel_detr.checkpoints.preprocessing import Normaliser, Preprocessing
from accel_detr.common.difference import Difference
from accel_detr.common.query_selection import QuerySelection
from accel_detr.exporting.to_onnx import Traced
from accel_detr.media.images import Size
from accel_detr.media.resizing import resize

#: In fp32 the largest difference, and in fp16 the typical one as a share of the output's spread.
_SCORES, _FRACTIONS, _HALF = 1e-2, 1e-3, 0.1
_LEVELS = 2  # of 255, between two implementations of a resampling filter


def pictures(count: int, size: Size) -> list[Image.Image]:
    draw = np.random.default_rng(count)
    coarse = (Image.fromarray(draw.integers(40, 216, (6, 8, 3), np.uint8)) for _ in range(count))
    return [picture.resize(size, Image.Resampling.BICUBIC) for picture in coarse]


def model_inputs(settings: Preprocessing, count: int, canvas: Size, masked: bool) -> dict[str, Tensor]:
    """Return the model's inputs for `count` test pictures. With a mask, all pictures but the first are padded."""
    pixels = torch.stack([torch.from_numpy(np.array(picture)) for picture in pictures(count, canvas)])
    sizes = torch.tensor([canvas, *[(canvas[0] * 3 // 4, canvas[1] * 2 // 3)] * (count - 1)]) if masked else None
    inputs = Normaliser(settings, pixels.device)(pixels, sizes, torch.float32)
    mask = {"pixel_mask": inputs["pixel_mask"].long()} if masked else {}
    return {"pixel_values": inputs["pixel_values"].contiguous(), **mask}


class Check:
    def __init__(self, file: Path, traced: Traced, settings: Preprocessing, is_half: bool) -> None:
        self._traced, self._settings, self._is_half = traced, settings, is_half
        model = onnx.load(file, "protobuf")
        self._inputs, self._outputs = (
            [value.name for value in part] for part in (model.graph.input, model.graph.output)
        )
        self._picks = [node.output[1] for node in model.graph.node if node.op_type == "TopK"]
        made = {name for node in model.graph.node for name in node.output}
        self._prepared = [name for name in ("pixel_values", "pixel_mask", "extent") if name in made]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*self._picks, *self._prepared))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, count: int, size: Size) -> dict[str, Difference]:
        """Run the file and the model on `count` pictures, and return the difference in each output.

        `size` is the pictures' for a file that resizes them, and else the canvas.
        """
        images = pictures(count, size)
        given = {"images": torch.from_numpy(np.array(images))}
        if not self._prepared:
            given = model_inputs(self._settings, count, size, "pixel_mask" in self._inputs)
        names = [*self._outputs, *self._picks, *self._prepared]
        found = self._session.run(names, {name: tensor.numpy() for name, tensor in given.items()})
        got = dict(zip(names, map(torch.from_numpy, found), strict=True))
        prepared = {name: got[name] for name in self._prepared}
        with QuerySelection([got[name] for name in self._picks if got[name].ndim == 2]) as selection, torch.no_grad():
            expected = dict(zip(self._outputs, self._traced(**prepared or given), strict=True))

        limits = {"logits": _SCORES, "pred_boxes": _FRACTIONS, "scores": _SCORES, "boxes": _FRACTIONS * max(size)}
        differences = {
            name: self._compare(expected[name], got[name], limits[name]) for name in expected if name in limits
        }
        if selection.picks:  # rounding may rank near scores differently, so the file's need only be as good
            calls = list(zip(selection.scores, selection.picks, strict=True))
            best = torch.cat([scores.topk(pick.shape[1]).values for scores, pick in calls], 1)
            picked = torch.cat([scores.gather(1, pick) for scores, pick in calls], 1)
            differences["selection"] = self._compare(best, picked, _SCORES)
        if prepared:
            differences["labels"] = Difference((expected["labels"] != got["labels"]).float().mean().item(), 0.1)
            differences["pixels"] = self._compare_pixels(images[0], prepared)
        return differences

    def _compare(self, expected: Tensor, actual: Tensor, limit: float) -> Difference:
        return (
            Difference.by_spread(expected, actual, _HALF)
            if self._is_half
            else Difference.between(expected, actual, limit)
        )

    def _compare_pixels(self, image: Image.Image, prepared: dict[str, Tensor]) -> Difference:
        """Return the mean difference between the file's resized pixels and ours, in levels of 255.

        A side may be one step off, since the file works its size out in integers.
        """
        settings, values, (spanned, original) = self._settings, prepared["pixel_values"][0], prepared["extent"][:, :2]
        width, height = (torch.tensor(values.shape[:0:-1]) * original / spanned).round().int().tolist()
        if np.abs(np.subtract((width, height), settings.sizing.resized(image.size))).max() > settings.sizing.multiple:
            return Difference(torch.inf, _LEVELS)
        levels = (values.permute(1, 2, 0)[:height, :width] - torch.tensor(settings.offset)) / torch.tensor(
            settings.gain
        )
        expected = resize(image, (width, height), settings.resample, settings.antialias)
        return Difference((levels - expected).abs().mean().item(), _LEVELS / 2)
