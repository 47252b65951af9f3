"""The `accel-detr` command: argument parsing and printing, and the checks behind `doctor`."""
