"""The report of an evaluation: which threshold, which mistakes, and which labels to check."""
