"""What `accel-detr detect` writes, and how it resumes."""
