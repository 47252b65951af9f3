"""What we know of transformers' modules."""

from accel_detr import moved

__getattr__ = moved.attributes_of(__name__)
