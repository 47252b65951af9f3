"""The `accel-detr` command: argument parsing and printing only."""
