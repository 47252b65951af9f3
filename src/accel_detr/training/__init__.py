"""Fine-tuning, on top of `transformers.Trainer`."""

from accel_detr import moved

__getattr__ = moved.attributes_of(__name__)
