"""The `accel-detr` command: argument parsing and printing, and the checks behind `doctor`."""

from accel_detr import moved

__getattr__ = moved.attributes_of(__name__)
