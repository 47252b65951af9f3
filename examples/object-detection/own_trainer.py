#!/usr/bin/env python
"""A Trainer script of your own. The two lines marked `accel_detr` are all that this package adds to it."""

import argparse
import json
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection, Trainer, TrainingArguments

import accel_detr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="facebook/detr-resnet-50")
parser.add_argument("--annotations", type=Path, required=True, help="COCO JSON, with the model's class ids")
parser.add_argument("--images", type=Path, required=True)
parser.add_argument("--output", required=True)
args = parser.parse_args()

processor = AutoImageProcessor.from_pretrained(args.model)
coco = json.loads(args.annotations.read_bytes())


class Photos:
    def __len__(self) -> int:
        return len(coco["images"])

    def __getitem__(self, index: int) -> Any:
        entry = coco["images"][index]
        boxes = [note for note in coco["annotations"] if note["image_id"] == entry["id"]]
        image = Image.open(args.images / entry["file_name"]).convert("RGB")
        return processor(image, annotations={"image_id": entry["id"], "annotations": boxes}, return_tensors="pt")


model = AutoModelForObjectDetection.from_pretrained(args.model)
accel_detr.optimize(model)  # accel_detr
trainer = Trainer(
    model,
    TrainingArguments(
        args.output,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        remove_unused_columns=False,
        report_to=[],
        optim="adamw_torch",  # the default is fused, which a Gaudi may lack
    ),
    train_dataset=Photos(),
    data_collator=accel_detr.Collator(model),  # accel_detr
    processing_class=processor,
)
trainer.train()
trainer.save_model()
