"""Mask models with their processors, and what stock transformers makes of a picture with them."""

import numpy as np
import torch
import transformers
from torch.nn import functional as F

import accel_detr
from accel_detr import Detector
from accel_detr.common.query_selection import QuerySelection
from tests.support import tiny
from tests.support.photos import NAMES, SMALL, photo


def processor_for(case):
    if case == "mask2former":
        return transformers.Mask2FormerImageProcessor(size={"shortest_edge": 70, "longest_edge": 128})
    if case.startswith("rf-"):
        return transformers.RfDetrImageProcessor(size={"height": 64, "width": 64})
    return transformers.DetrImageProcessor(size=SMALL)


def mask_model(case="detr-segmentation", **changes):
    """Its masks cover a part of the picture. Random weights alone often give all of it, or none."""
    model = tiny.stock_model(case, shallow=True, **changes)
    model.config.id2label = dict(enumerate(NAMES))
    model.config.label2id = {name: number for number, name in enumerate(NAMES)}
    if hasattr(model, "mask_head"):
        first, *_, last = (
            layer for layer in model.mask_head.modules() if getattr(layer, "kernel_size", None) == (3, 3)
        )
        with torch.no_grad():
            first.weight[:, model.config.d_model :] *= 300  # or all queries have nearly one mask
            last.bias -= model(torch.randn(1, 3, 64, 96, generator=torch.manual_seed(0))).pred_masks.median()
    return model


def mask_detector(case="detr-segmentation", **options):
    return Detector(mask_model(case), processor_for(case), **{"threshold": 0, **options})


def save_mask_model(folder, case="detr-segmentation"):
    mask_model(case).save_pretrained(folder)
    processor_for(case).save_pretrained(folder)
    return folder


def enlarged(logits, size):
    return F.interpolate(logits[None], size[::-1], mode="bilinear", align_corners=False)[0].numpy()


def assert_are_stocks_masks(result, logits, doubt=1e-3):
    """Each mask is that of one query, except where its logit is all but 0. Returns which queries fit each mask."""
    logits = enlarged(logits, (result.width, result.height))
    is_sure = np.abs(logits) > doubt * logits.std()
    misses = ((result.mask_array()[:, None] != (logits > 0)) & is_sure).sum((2, 3))
    assert len(result)
    assert not misses.min(1).any()
    assert (misses > 0).mean() > 0.5  # other queries' masks would not do
    return misses == 0


@torch.no_grad()
def assert_detects_stocks_masks(case, backend, **options):
    """On a padded batch, and again once a graph may have been captured."""

    model = accel_detr.optimize(mask_model(case), backend, **options)
    detector = Detector(model, processor_for(case), threshold=0, clip=False, batch_size=2, buckets=False)
    for seed in (0, 2, 4):
        pictures = [photo(*(64, 64) if case.startswith("rf-") else (96, 64), seed=seed + i) for i in range(2)]
        for picture, result in zip(pictures, detector(pictures), strict=True):
            inputs = detector._runner._inputs_for([detector._runner.prepare(picture, detector.request())])
            with QuerySelection():
                outputs = mask_model(case)(inputs["pixel_values"].cpu())
            logits = outputs.get("pred_masks", outputs.get("masks_queries_logits"))[0]
            has_mask = assert_are_stocks_masks(result, logits)  # two queries may have the same one
            if "pred_boxes" in outputs:
                has_box = np.abs(result.cxcywhn[:, None] - outputs.pred_boxes[0].numpy()).max(2) <= 1e-3
                assert (has_mask & has_box).any(1).all()
    return detector
