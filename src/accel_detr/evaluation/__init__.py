"""Scores detections against labels: matching, COCO's metrics and the report."""
