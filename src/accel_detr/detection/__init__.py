"""From images to boxes: `Detector` and its results."""
