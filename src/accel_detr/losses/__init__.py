"""Matching and losses whose shapes do not depend on the number of boxes, and which read nothing on the host.

L is the number of prediction sets (decoder layers), B the batch, Q queries, C classes and T the padded target count.
"""
