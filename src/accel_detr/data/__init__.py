"""Pictures and their labels: finding, reading, resizing and drawing."""

from accel_detr import moved

__getattr__ = moved.attributes_of(__name__)
